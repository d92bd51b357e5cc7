"""Elementary functions as IR, since LLVM would call the C library lane by lane.

No function needs `fma` to be fused: a product that must be exact has factors whose significant
bits fit in one float. A printer must not reassociate or contract any other arithmetic.
"""
