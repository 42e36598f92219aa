"""What a download from the model hub says, as it starts and when it fails."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from crewrt import console
from crewrt.errors import LLMError


@contextmanager
def downloading(name: str, *, otherwise: str) -> Iterator[None]:
    """`otherwise` says how to do without the hub."""
    from huggingface_hub import constants

    # Setups for mirrors give years here, and past 24 days the hub's client overflows as it connects.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 60 * 60)
    console.write(f"Fetching {name} from the Hugging Face hub. This happens once.\n", sys.stderr)
    try:
        yield
    except LLMError:
        raise
    except Exception as error:
        raise LLMError(
            f"Could not download {name!r} from the Hugging Face hub: {console.shorten(error, 200)} "
            f"Check the name and the network, or {otherwise}."
        ) from error
