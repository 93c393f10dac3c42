"""What a machine may lack. A test that asks for it there is skipped."""

import shutil
import subprocess

import pytest


def downloaded(model):
    """The folder of a model from Hugging Face."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(model, allow_patterns=["*.safetensors", "*.json", "*.txt"])
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


def in_browser(url, scratch):
    """A page's HTML once its scripts have run, in headless Chromium. It can resolve no name."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    quiet = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
    options = ["--headless", "--no-sandbox", "--disable-gpu", *quiet.split(), f"--user-data-dir={scratch / 'browser'}"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--virtual-time-budget=5000"]
    return subprocess.run([chromium, *options, "--dump-dom", url], capture_output=True, text=True, check=True).stdout
