"""The operators, each written once against the Array API standard."""
