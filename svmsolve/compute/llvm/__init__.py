"""numba intrinsics that emit LLVM IR directly.

An intrinsic takes the *types* of its arguments. It returns the call's signature and `generate_ir`, which
emits the instructions for the argument *values*.
"""
