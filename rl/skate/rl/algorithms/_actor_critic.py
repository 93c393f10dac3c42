"""What PPO and IMPALA share: a policy with a value function, and sums along rollouts."""

from __future__ import annotations

import torch
from gymnasium import spaces
from torch import nn

from skate.rl._learner import Tensors
from skate.rl._networks import Builder, initialize_orthogonally
from skate.rl._quick_layers import through
from skate.rl._quick_policy import Act, quick_policy
from skate.rl.core.rl_module import RLModule

_ROWS_AT_ONCE = 1024


class ActorCritic(RLModule):
    def _build(self, builder: Builder) -> None:
        model, count = self.model_config, self.actions.output_count
        shares = model["vf_share_layers"]
        if shares is None:  # the value's gradients would drown the policy's, but convolutions are too costly to repeat
            shares = any(part.is_image for part in self.layout.parts)
        self.encoder, width = builder.encoder()
        self.value_encoder = None if shares else builder.encoder()[0]
        self.log_std = None
        if model["free_log_std"] and self.actions.is_continuous:
            self.log_std = nn.Parameter(torch.zeros(count := count // 2))
        self.policy_head, self.value_head = builder.head(width, count), builder.head(width, 1)
        initialize_orthogonally(self)
        initialize_orthogonally(self.policy_head[-1], 0.01)
        initialize_orthogonally(self.value_head[-1], 1)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self._with_log_std(self.policy_head(self.encoder(features)))

    def _quick_explorer(self, steps: int, rows: int, generator: torch.Generator) -> Act | None:
        space = self.action_space
        if not (self.features.changes_nothing and isinstance(space, spaces.Discrete) and self.device.type == "cpu"):
            return None
        noise = torch.empty(steps, rows, int(space.n)).exponential_(generator=generator)
        return quick_policy([*self.encoder, *self.policy_head], int(space.start), noise)

    def outputs_and_values(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = self.features(packed)
        if self.value_encoder is None:
            encoded = self.encoder(features)
            outputs, values = self.policy_head(encoded), self.value_head(encoded)
        else:
            outputs = through(self.encoder, self.policy_head, features)
            values = through(self.value_encoder, self.value_head, features)
        return self._with_log_std(outputs), values.squeeze(1)

    def values(self, packed: torch.Tensor) -> torch.Tensor:
        encoder = self.encoder if self.value_encoder is None else self.value_encoder
        pieces = packed.tensor_split(-(-len(packed) // _ROWS_AT_ONCE))
        return torch.cat([through(encoder, self.value_head, self.features(rows)) for rows in pieces]).squeeze(1)

    def compute_values(self, batch: Tensors) -> torch.Tensor:
        """The value of each observation in `batch["obs"]`."""
        with torch.no_grad():
            return self.values(self.layout.pack_batch(batch["obs"]).to(self.device))

    def _with_log_std(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs if self.log_std is None else torch.cat([outputs, self.log_std.expand_as(outputs)], 1)


def ends(batch: Tensors) -> torch.Tensor:
    return batch["terminated"] | batch["truncated"]


def following_values(module: ActorCritic, batch: Tensors, values: torch.Tensor) -> torch.Tensor:
    """The value of each `next_obs`, which is 0 after termination but not after truncation."""
    following, unknown = values.roll(-1, 0), batch["truncated"].clone()
    unknown[-1] = True
    was_training = module.training
    following[unknown] = module.eval().values(batch["next_obs"][unknown])  # batch norm cannot train on one row
    module.train(was_training)
    return following * ~batch["terminated"]


def sum_backwards(terms: torch.Tensor, decays: torch.Tensor) -> torch.Tensor:
    """`x[t] = terms[t] + decays[t] * x[t + 1]`. The loop is in NumPy, whose calls cost far less than torch's."""
    sums, factors = terms.cpu().numpy().copy(), decays.cpu().numpy()
    for t in range(len(sums) - 2, -1, -1):
        sums[t] += factors[t] * sums[t + 1]
    return torch.as_tensor(sums, device=terms.device)
