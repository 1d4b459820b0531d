"""How far one model's predictions are from another's."""

from torch import Tensor


def kl_divergence(true_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(true || other) in nats at each position: [tokens, vocabulary] -> [tokens]"""
    truth, guess = true_logits.log_softmax(-1), logits.log_softmax(-1)
    return (truth.exp() * (truth - guess)).sum(-1)
