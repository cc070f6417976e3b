"""Configures mixture-of-experts (MoE) layers: experts, routing and load balancing."""

from dataclasses import dataclass
from typing import Literal

from megatron_pp.config.schema.keys import Count, Natural, NonNegative, Positive, divisors, one_of
from megatron_pp.config.schema.limits import Experts, SharedExperts, Width
from megatron_pp.config.schema.origins import Section
from megatron_pp.errors import ConfigError

MOE_TRAINING_KEYS = ("aux_loss_coeff", "z_loss_coeff", "bias_update_rate")
"""These keys only affect training, and are no part of the architecture."""


@dataclass(kw_only=True)
class MoEConfig(Section):
    """Replaces each MLP with routed SwiGLU experts. No token is ever dropped."""

    # Routed experts
    num_experts: Experts = 8
    """The number of routed experts in a layer."""
    ffn_hidden_size: Width | None = None
    """The intermediate width of one expert. Unset is model_cfg.ffn_hidden_size."""
    swiglu_limit: Positive | None = None
    """Gives routed experts the clamped SwiGLU of gpt-oss, whose inputs are limited to this value."""
    num_dense_layers: Natural = 0
    """The number of layers at the start of the model that keep a dense MLP."""

    # Shared experts
    num_shared_experts: SharedExperts = 0
    """The number of shared experts, which every token goes through as well."""
    shared_ffn_hidden_size: Width | None = None
    """The intermediate width of one shared expert. Unset is that of a routed one."""

    # Routing
    top_k: Experts = 2
    """The number of experts that each token is routed to."""
    score_function: Literal["softmax", "sigmoid"] = "softmax"
    """The function that turns router logits into scores: softmax or sigmoid."""
    normalize_top_k: bool = True
    """Normalizes the scores of a token's chosen experts, so that they sum to 1."""
    routing_scale: Positive = 1.0
    """A factor on the gate weights of the routed experts."""
    num_groups: Count = 1
    """The number of equal groups of experts, for group-limited routing. A group's score is the sum of its two best
    experts' scores."""
    top_groups: Count = 1
    """The number of best groups, among whose experts a token chooses."""

    # Load balancing and router losses
    aux_loss_coeff: NonNegative = 0.01
    """The weight of each layer's auxiliary load-balancing loss, which is taken for each sequence. Unset is 0 for frozen
    routers, else the base model's."""
    bias_update_rate: NonNegative = 0.0
    """The rate of auxiliary-loss-free load balancing: each update moves an expert's selection bias this far towards an
    even load."""
    z_loss_coeff: NonNegative = 0.0
    """The weight of each layer's router z-loss, which keeps the router's logits small."""

    @property
    def shared_width(self) -> int:
        """The intermediate width of all shared experts together."""
        return self.num_shared_experts * (self.shared_ffn_hidden_size or self.ffn_hidden_size or 0)

    def validate(self, num_layers: int, ep: int) -> None:
        if self.top_k > self.num_experts:
            raise ConfigError(
                f"model_cfg.moe.top_k={self.top_k} is above num_experts={self.num_experts}", advice="lower it"
            )
        if self.num_dense_layers >= num_layers:
            raise ConfigError(
                f"model_cfg.moe.num_dense_layers={self.num_dense_layers} leaves none of the {num_layers} layers with "
                "experts",
                advice="lower it, or set model_cfg.moe=None",
            )
        if self.num_experts % ep:
            raise ConfigError(
                f"model_cfg.parallel.ep={ep} does not divide moe.num_experts={self.num_experts}",
                advice=f"use ep={one_of(divisors(self.num_experts))}",
            )
        if self.shared_ffn_hidden_size and not self.num_shared_experts:
            raise ConfigError(
                "model_cfg.moe.shared_ffn_hidden_size needs shared experts", advice="set moe.num_shared_experts"
            )
        self._validate_groups()

    def _validate_groups(self) -> None:
        fitting = [count for count in divisors(self.num_experts) if count == 1 or count < self.num_experts]
        if self.num_groups not in fitting:
            raise ConfigError(
                f"model_cfg.moe.num_groups={self.num_groups} does not cut num_experts={self.num_experts} into equal "
                "groups of two or more",
                advice=f"use {one_of(fitting)}",
            )
        fewest = -(-self.top_k * self.num_groups // self.num_experts)
        if not fewest <= self.top_groups <= self.num_groups:
            raise ConfigError(
                f"model_cfg.moe.top_groups={self.top_groups} does not fit top_k={self.top_k} and "
                f"num_groups={self.num_groups}",
                advice=f"use {fewest} to {self.num_groups}",
            )
