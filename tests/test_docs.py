"""What the docs tell a newcomer to type works, and their links lead somewhere."""

import re
import sys
import tomllib
import types

import torch
from helpers import REPOSITORY, doc_commands, fumo, photo, save, with_glare, write_photos, write_toml
from random_diffusion import save_random_alexnet, save_tiny_pipeline
from random_published import PUBLISHED

import cli


def test_every_line_of_the_quick_start_runs(tmp_path):
    printed = [fumo(*words, cwd=tmp_path).stdout for words in doc_commands(REPOSITORY / "README.md")]
    assert len(printed) > 10 and "input_psnr" in printed[-1]


def write_stand_in_datasets(data):
    pairs = [(f"Real/blended/{n}.jpg", f"Real/transmission_layer/{n}.jpg") for n in range(1, 111)]
    pairs += [("Nature/natural_I/1.jpg", "Nature/natural_T/1.jpg"), ("Nature/testB/1.jpg", "Nature/testA1/1.jpg")]
    pairs += [(f"SIR2/Wild/{n}/m.jpg", f"SIR2/Wild/{n}/g.jpg") for n in (1, 2)]
    pairs += [(f"RR4K/{half}/blend/1.png", f"RR4K/{half}/transmission/1.png") for half in ("train", "test")]
    pairs += [("RRW/hf/a/1.jpg", "RRW/hf/GT_hf/a_GT.png"), ("DRR/blended/1.png", "DRR/transmission_layer/1.png")]
    for seed, (mixed, target) in enumerate(pairs):
        save(data / mixed, with_glare(photo(seed, 40, 40), seed))
        save(data / target, photo(seed, 40, 40))
    write_photos(data / "coco", 2, first=500)


def test_the_papers_page_runs_on_tiny_stand_ins(tmp_path, monkeypatch, capsys, server, scheduler):
    write_stand_in_datasets(tmp_path / "data")
    (tmp_path / "manifests").symlink_to(REPOSITORY / "manifests")
    (tmp_path / "LulululuDe").mkdir()
    (tmp_path / "LulululuDe/FUMO").symlink_to(PUBLISHED / "fumo/weights")
    save_tiny_pipeline(tmp_path / "base")
    save_random_alexnet(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pyiqa", types.SimpleNamespace(create_metric=lambda *_, **__: torch.mean))
    monkeypatch.setattr("fumo_train.methods.fumo.published._COARSE_LONG_SIDE", 64)
    monkeypatch.chdir(tmp_path)

    def shrunk(words):
        """The same command, with a tiny model, few steps and small images."""
        words = [{"16120": "2", "768": "40"}.get(word, word) for word in words]
        if words[0] == "precompute":
            return [
                *words,
                "--size=32",
                f"--model={server.model}",
                f"--server={server.url}",
                f"--scheduler={scheduler}",
            ]
        if words[0] != "train":
            return words
        has_config = words[-2] == "--config"
        tables = tomllib.loads((tmp_path / words[-1]).read_text()) if has_config else {}
        tables |= {"data": {"crop": 32}, "train": {"steps": 1, "examples": 1}}
        tables |= {"refine": {"width": 4, "encoder_blocks": [1], "decoder_blocks": [1]}} if words[1] == "refine" else {}
        base = ["--base=base"] * (words[1] == "coarse")
        return [*words[: -2 if has_config else None], *base, f"--config={write_toml(tmp_path / 'c.toml', tables)}"]

    printed = []
    for words in doc_commands(REPOSITORY / "docs/paper.md"):
        assert not cli.app(shrunk(words), standalone_mode=False), words
        printed.append(capsys.readouterr().out)
    assert any("96 of 96 samples complete, 96 paired" in one for one in printed)
    assert "Average (23)" in printed[-1] and "fine-decoder & ours" in printed[-1] and "MUSIQ" in printed[-1]


def test_every_link_leads_to_a_file_and_a_heading():
    pages = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]
    links = [
        (page, *link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 40
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), (page, path)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (page, anchor)
