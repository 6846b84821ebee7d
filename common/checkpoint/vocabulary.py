"""Checks that a draft model numbers its tokens as the model does."""

from kvrelay.common.checkpoint.tokenizer import is_stand_in, load_tokenizer
from kvrelay.common.config import ModelInfo
from kvrelay.common.errors import ConfigError


def check_same_vocabulary(model: ModelInfo, drafter: ModelInfo) -> None:
    """Only ids pass between the two, so their padding and their ways to split text may differ.

    So may the names of special tokens, which fine-tunes often change.
    """
    if problem := _difference(model, drafter):
        raise ConfigError(
            f"{drafter.name} cannot draft for {model.name}: {problem}. A draft model needs the "
            "same vocabulary, as the smaller models of one family mostly have"
        )


def _difference(model: ModelInfo, drafter: ModelInfo) -> str | None:
    for one, other in ((model, drafter), (drafter, model)):
        if is_stand_in(one.tokenizer_dir) and not is_stand_in(other.tokenizer_dir):
            return f"{one.name} has no tokenizer"
    if drafter.token_limit != model.token_limit:
        return f"it has {drafter.token_limit:,} tokens, and the model has {model.token_limit:,}"
    if drafter.tokenizer_digest == model.tokenizer_digest:
        return None
    ours, theirs = _tokens_by_id(model), _tokens_by_id(drafter)
    special = set(model.special_token_ids) & set(drafter.special_token_ids)
    for id_ in range(model.token_limit):
        if ours.get(id_) != theirs.get(id_) and id_ not in special:
            return f"its token {id_} is {theirs.get(id_)!r}, and the model's is {ours.get(id_)!r}"
    return None


def _tokens_by_id(model: ModelInfo) -> dict[int, str]:
    return {id_: token for token, id_ in load_tokenizer(model.tokenizer_dir).get_vocab().items()}
