"""The Qwen3 decoder. Module names are the checkpoint's tensor names."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qwen3cli.model.config import Qwen3Config
from qwen3cli.model.operations import Operations


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()  # activations reach 10,000, and their squares overflow float16
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class Attention(nn.Module):
    """Grouped-query attention, with each query and key head normalised before RoPE."""

    def __init__(self, config: Qwen3Config, layer: int) -> None:
        super().__init__()
        self.layer = layer
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        bias = config.attention_bias or config.qkv_bias
        self.q_proj = nn.Linear(config.hidden_size, queries, bias)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias)
        self.v_proj = nn.Linear(config.hidden_size, keys, bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, config.attention_bias)
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps) if config.qk_norm else None

    def forward(self, x: Tensor, residual: Tensor, ops: Operations) -> Tensor:
        q, k, v = ops.project(x, self.q_proj, self.k_proj, self.v_proj)
        attended = ops.attention(self.layer, q, k, v, self.q_norm, self.k_norm)
        return ops.project_onto(residual, attended, self.o_proj)


class MLP(nn.Module):
    """SwiGLU: down(silu(gate(x)) * up(x))"""

    def __init__(self, hidden_size: int, inner_size: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, inner_size, bias)
        self.up_proj = nn.Linear(hidden_size, inner_size, bias)
        self.down_proj = nn.Linear(inner_size, hidden_size, bias)

    def forward(self, x: Tensor, residual: Tensor, ops: Operations) -> Tensor:
        gate, up = ops.project(x, self.gate_proj, self.up_proj)
        return ops.project_onto(residual, ops.swiglu(gate, up), self.down_proj)


class MixtureOfExperts(nn.Module):
    """Many small MLPs, of which a router picks a few for each token."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self.gate = nn.Linear(config.hidden_size, config.num_experts, bias=False)
        self.experts = nn.ModuleList(
            MLP(config.hidden_size, config.moe_intermediate_size, bias=False) for _ in range(config.num_experts)
        )

    def forward(self, x: Tensor, residual: Tensor, ops: Operations) -> Tensor:
        return ops.mix_experts(residual, x, ops.linear(x, self.gate), self.experts)


class Block(nn.Module):
    """Each half reads a normalised copy of the residual stream, and adds its result back."""

    def __init__(self, config: Qwen3Config, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = (
            MixtureOfExperts(config)
            if config.has_experts(layer)
            else MLP(config.hidden_size, config.intermediate_size, config.mlp_bias)
        )

    def forward(self, x: Tensor, ops: Operations) -> Tensor:
        x = self.self_attn(ops.norm(x, self.input_layernorm), x, ops)
        return self.mlp(ops.norm(x, self.post_attention_layernorm), x, ops)


class Decoder(nn.Module):
    recomputes_blocks = False  # gradient checkpointing: keep only each block's input for the backward pass

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        embeddings = torch.empty(config.vocab_size, config.hidden_size)
        self.embed_tokens = nn.Embedding.from_pretrained(embeddings, freeze=False)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, ops: Operations) -> Tensor:
        for block in self.layers:
            x = checkpoint(block, x, ops, use_reentrant=False) if self.recomputes_blocks else block(x, ops)
        return ops.norm(ops.select_outputs(x), self.norm)


class LanguageModel(nn.Module):
    """Embeddings, the decoder and the head."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def hidden_states(self, tokens: Tensor, ops: Operations) -> Tensor:
        """[batch, tokens] ids -> [batch, outputs, hidden], ready for the head."""
        return self.model(ops.embed(tokens, self.model.embed_tokens), ops)
