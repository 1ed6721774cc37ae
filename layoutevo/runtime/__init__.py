"""What a program needs to run on packed arrays. It imports only NumPy and numba.

A Python export holds these modules whole, one after the other. So they import each other only as
`from layoutevo.runtime.MODULE import NAME`, at the top, and no two define the same name.
"""
