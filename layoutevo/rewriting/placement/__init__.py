"""Where the arrays that a kernel allocates get their memory: huge pages, alignment and reuse."""
