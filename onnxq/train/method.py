"""The choices that give a stored state its meaning. A checkpoint records them."""

from pydantic import BaseModel, ConfigDict, Field


class Method(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # Training makes up for much of the weights' rounding, which is the same in every sample, and
    # for none of an input's. So a search counts only this share of what narrow weights lose.
    lasting_share: float = Field(default=0.5, gt=0, le=1)
    finest_logit_step: float = Field(default=1 / 16, ge=0, le=1)  # where labels are learned
    logits_as_values: bool = True  # under --loss auto, without labels
