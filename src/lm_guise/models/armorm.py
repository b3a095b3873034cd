"""ArmoRM (Wang et al. 2024), so that its weights load without its remote code.

It regresses 19 objectives from the last token, and mixes them by a gate that reads the end of the
prompt. The attribute names are those of the published checkpoint.
"""

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel, LlamaPreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

ARCHITECTURE = "LlamaForRewardModelWithGating"
# Llama 3's <|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n
ASSISTANT_HEADER = (128009, 128006, 78191, 128007, 271)


class Gate(nn.Module):
    def __init__(self, widths: list[int], temperature: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, widths, widths[1:]))
        self.logit_scale = nn.Parameter(torch.ones(1))
        self.temperature = temperature

    def forward(self, state: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            state = layer(state).relu()
        shares: Tensor = (last(state).float() / self.temperature).softmax(-1)
        return shares * self.logit_scale


class ArmoRM(LlamaPreTrainedModel):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        objectives = getattr(config, "num_objectives", 19)
        hidden = [getattr(config, "gating_hidden_dim", 1024)] * getattr(
            config, "gating_n_hidden", 3
        )
        self.model = LlamaModel(config)
        self.regression_layer = nn.Linear(config.hidden_size, objectives, bias=False)
        self.reward_transform_matrix = nn.Parameter(torch.eye(objectives))
        widths = [config.hidden_size, *hidden, objectives]
        self.gating = Gate(widths, getattr(config, "gating_temperature", 10))
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> SequenceClassifierOutput:
        """Rows are padded on the right."""
        states = self.model(input_ids, attention_mask, use_cache=False).last_hidden_state
        header = input_ids.new_tensor(ASSISTANT_HEADER)
        starts = (input_ids.unfold(1, len(header), 1) == header).all(-1)
        if not starts.any(1).all():
            raise ValueError("ArmoRM needs Llama 3's assistant header before the reply.")
        rows = torch.arange(len(states), device=states.device)
        prompt_end = starts.cumsum(1).argmax(1)  # the last header's first token
        objectives = self.regression_layer(states[rows, attention_mask.sum(1) - 1]).float()
        adjusted = objectives @ self.reward_transform_matrix.float()
        reward = (self.gating(states[rows, prompt_end]) * adjusted).sum(-1, keepdim=True)
        return SequenceClassifierOutput(logits=reward)
