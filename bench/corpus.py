"""Real text for quality.py, as tokens. Both are kept in a folder, and made if they are missing."""

import lzma
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

# The Linux kernel's documentation in English: 21 MB, under the GPL 2.0.
PACKAGE = "linux-doc-6.1"
VOCABULARY = 4096


def fetch_text() -> str:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "download", PACKAGE], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "-x", *Path(folder).glob("*.deb"), folder], check=True)
        pages = sorted(Path(folder).rglob("*.rst.txt"))
        return "\n".join(p.read_text("utf-8") for p in pages if "translations" not in p.parts)


def text_in(folder: Path) -> str:
    """From text.txt if there is one; otherwise from Debian's package."""
    if (own := folder / "text.txt").exists():
        return own.read_text("utf-8")
    if not (fetched := folder / "text.txt.xz").exists():
        fetched.write_bytes(lzma.compress(fetch_text().encode(), preset=3))
    return lzma.decompress(fetched.read_bytes()).decode()


def tokenize(text: str, pretrained: str | None) -> np.ndarray:
    import tokenizers  # noqa: PLC0415

    pieces = [text[at : at + 100_000] for at in range(0, len(text), 100_000)]
    if pretrained:
        tokenizer = tokenizers.Tokenizer.from_pretrained(pretrained)
    else:
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(pieces, VOCABULARY, show_progress=False)
    return np.concatenate([np.array(tokenizer.encode(piece).ids, np.uint16) for piece in pieces])


def tokens_in(folder: Path, pretrained: str | None) -> torch.Tensor:
    """By that model's tokenizer, or else by a small one that is trained on the text."""
    path = folder / f"tokens-{Path(pretrained).name if pretrained else VOCABULARY}.npz"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, tokens=tokenize(text_in(folder), pretrained))
    return torch.from_numpy(np.load(path)["tokens"].astype(np.int32))
