"""References that several cases share. Their options are the ways a kernel may depart."""

import numpy as np


def softmax(x, exp=np.exp, total=lambda e: e.sum(-1)):
    e = exp(x - x.max(-1, keepdims=True))
    return e / total(e)[..., None]


def log_sum_exp(x, exp=np.exp):
    top = x.max(-1)
    return np.log(exp(x - top[..., None]).sum(-1)) + top


def layer_norm(x, eps=1e-5, ddof=0, keep=lambda statistic: statistic):
    mean = keep(x.mean(-1, keepdims=True))
    return (x - mean) * keep(1 / np.sqrt(x.var(-1, keepdims=True, ddof=ddof) + eps))


def one_pass_layer_norm(x):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + 1e-5)


def attention(q, k, v, window=32, scale=0.125, scores=lambda s: s, weights=lambda p: p):
    age = np.subtract.outer(np.arange(len(q)), np.arange(len(k)))
    masked = np.where((age >= 0) & (age < window), scores(q @ k.T * scale), -np.inf)
    return weights(softmax(masked)) @ v


def gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))
