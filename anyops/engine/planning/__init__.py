"""What every target needs to know about a call before it compiles a kernel."""
