"""Files that earlier releases wrote."""

import json
import shutil

import halfbyte
from halfbyte.quantization import quantize


def test_they_give_their_tokens(fixtures):
    listings = sorted(fixtures.glob("stored/*/expected.json"))
    assert listings
    for listing in listings:
        for case in json.loads(listing.read_text()):
            source = listing.with_name(case["model"]) if "model" in case else fixtures / case["fixture"]
            model = halfbyte.load(source, "cpu", activations="float")
            options = {"state": model.load_state(listing.with_name(case["state"]))} if "state" in case else {}
            found = model.generate(case["prompt"], len(case["tokens"]), ignore_eos=True, **options)
            assert found == case["tokens"], (listing.parent.name, case)


def test_force_replaces_them(fixtures, tmp_path):
    source = fixtures / "rwkv7/random/model.pth"
    model = halfbyte.load(source, "cpu")
    state = model.prefill([1])
    folders, states = list(fixtures.glob("stored/*/*/config.json")), list(fixtures.glob("stored/*/*state*"))
    assert folders
    assert states
    for number, config in enumerate(folders):
        output = tmp_path / str(number)
        output.mkdir()
        for file in config.parent.iterdir():
            shutil.copyfile(file, output / file.name)
        quantize(source, output, "awq", method="rtn", force=True)
        assert (
            json.loads((output / "config.json").read_text())["quantization_config"]["quant_method"] == "awq"
        )
    for file in states:
        state.save(shutil.copyfile(file, tmp_path / "state"), force=True)
        assert (model.load_state(tmp_path / "state").wkv == state.wkv).all()
