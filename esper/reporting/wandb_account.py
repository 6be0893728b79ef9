"""Finding out at once that W&B has no key, where it would prompt or retry."""

import os

from requests.utils import get_netrc_auth

from esper.common.errors import EsperError


def require_key() -> None:
    import wandb

    settings = wandb.setup().settings
    if not (os.environ.get("WANDB_API_KEY") or settings.identity_token_file or get_netrc_auth(settings.base_url)):
        raise EsperError("W&B has no API key. Run `wandb login` or set WANDB_API_KEY; logger=offline needs neither.")
