// Left out, with all of autograd.
