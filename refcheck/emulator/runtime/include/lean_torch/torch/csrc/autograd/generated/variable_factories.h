// Left out: with no autograd, torch::zeros is at::zeros.
