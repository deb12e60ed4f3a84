"""A model reads no file outside its own folder or the hub's cache, whatever links it brings."""

import os

import onnx
import onnx_ir
import pytest
from huggingface_hub import constants

from tests.graph.samples import X, adder, save_external
from tests.support import fails, models
from tests.support.scripts import output_of

SNAPSHOT = "hub/models--me--repo/snapshots/abc/onnx"
BLOB = "hub/models--me--repo/blobs/1"
MARKER = "hub/blobs/.huggingface-shared-blobs"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))


@pytest.fixture(params=["path", "onnx_ir"])
def source_of(request):
    return onnx_ir.load if request.param == "onnx_ir" else str


def lay_out(root, folder, weights, links, size=5000):
    """A model in `folder` that asks for data/w.bin, whose bytes are really at `weights`."""
    made = save_external(adder(size), root / "made", "data/w.bin")
    places = {made: root / folder / "model.onnx", made.parent / "data/w.bin": root / weights}
    for file, place in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        file.rename(place)
    for link, target in links.items():
        (root / link).parent.mkdir(parents=True, exist_ok=True)
        if target is None:
            (root / link).touch()
        else:
            (root / link).symlink_to(os.path.relpath(root / target, (root / link).parent))
    return root / folder / "model.onnx"


async def assert_answers(engine, source):
    assert (await (await engine.load(source))(X))["y"][2] == 2.5


ESCAPES = {
    "a file": ("m", "private/w", {"m/data/w.bin": "private/w"}),
    "a folder": ("m", "private/w.bin", {"m/data": "private"}),
    "a chain": ("m", "private/w", {"m/data/w.bin": "m/a", "m/a": "m/b/w", "m/b": "private"}),
    "a folder whose name begins alike": ("m", "m2/w", {"m/data/w.bin": "m2/w"}),
    "a file that is not there": ("m", "private/w", {"m/data/w.bin": "private/absent"}),
    "the hub's token": ("m", "home/token", {"m/data/w.bin": "home/token"}),
    "out of a snapshot": (SNAPSHOT, "hub/w", {f"{SNAPSHOT}/data/w.bin": "hub/w"}),
    "a blob that is a link": (SNAPSHOT, "private/w", {f"{SNAPSHOT}/data/w.bin": BLOB, BLOB: "private/w"}),
    "blobs that are a link": (
        SNAPSHOT,
        "private/1",
        {f"{SNAPSHOT}/data/w.bin": BLOB, os.path.dirname(BLOB): "private"},
    ),
    "blobs that are not the hub's": (SNAPSHOT, "hub/blobs/a/w", {f"{SNAPSHOT}/data/w.bin": "hub/blobs/a/w"}),
}
WITHIN = {
    "a file": ("m", "m/w", {"m/data/w.bin": "m/w"}),
    "a folder": ("m", "m/v2/w.bin", {"m/data": "m/v2"}),
    "out and back in": ("m", "m/w", {"m/data/w.bin": "other/w", "other/w": "m/w"}),
    "a snapshot": (SNAPSHOT, BLOB, {f"{SNAPSHOT}/data/w.bin": BLOB}),
    "a blob that repositories share": (
        SNAPSHOT,
        "hub/blobs/ab/abcd",
        {f"{SNAPSHOT}/data/w.bin": BLOB, BLOB: "hub/blobs/ab/abcd", MARKER: None},
    ),
    "into the cache": ("m", f"home/{BLOB}", {"m/data/w.bin": f"home/{BLOB}"}),
}


@pytest.mark.parametrize("size", [3, 400_000])
@pytest.mark.parametrize("layout", ESCAPES)
async def test_a_link_out_of_the_folder_is_refused(engine, tmp_path, source_of, layout, size):
    source = source_of(lay_out(tmp_path, *ESCAPES[layout], size))
    with fails("BAD_DATA", match="'data/w.bin'.* link outside the model's folder"):
        await engine.load(source)


@pytest.mark.parametrize("layout", WITHIN)
async def test_a_link_within_the_folder_or_the_cache_works(engine, tmp_path, source_of, layout):
    path = lay_out(tmp_path, *WITHIN[layout], 400_000)
    await assert_answers(engine, source_of(path))
    (tmp_path / "current").symlink_to(path.parent)
    await assert_answers(engine, source_of(tmp_path / "current" / path.name))


async def test_the_cache_is_found_without_importing_the_hub(tmp_path):
    path = lay_out(tmp_path, *WITHIN["into the cache"])
    (tmp_path / "linked").symlink_to("home")
    script = """
        os.environ["HF_HOME"] = sys.argv[2]
        for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
            os.environ.pop(name, None)
        asyncio.run(aionn.load(sys.argv[1]))
        print("huggingface_hub" in sys.modules)
    """
    assert await output_of(script, path, tmp_path / "linked") == ["False"]


async def test_a_loop_of_links_is_refused(engine, tmp_path):
    path = lay_out(tmp_path, "m", "w", {"m/data/w.bin": "m/a", "m/a": "m/data/w.bin"})
    with fails("BAD_DATA", match="cannot be read"):
        await engine.load(path)


async def test_a_pipe_is_refused_without_waiting_for_a_writer(engine, tmp_path):
    path = lay_out(tmp_path, "m", "m/data/other", {})
    os.mkfifo(tmp_path / "m/data/w.bin")
    with fails("BAD_DATA", match="not a regular file"):
        await engine.load(path)


@pytest.mark.parametrize("swapped", ["data/w.bin", "data", ""])
async def test_a_link_that_appears_after_the_check_is_not_followed(
    engine, tmp_path, monkeypatch, source_of, swapped
):
    source = source_of(save_external(adder(5000), tmp_path / "m", "data/w.bin"))
    save_external(adder(5000), tmp_path / "private", "data/w.bin")
    real = os.path.realpath

    def resolve_then_swap(path, **options):
        found = real(path, **options)
        if str(path).endswith("w.bin") and not (tmp_path / "aside").exists():
            (tmp_path / "m" / swapped).rename(tmp_path / "aside")
            (tmp_path / "m" / swapped).symlink_to(tmp_path / "private" / swapped)
        return found

    monkeypatch.setattr(os.path, "realpath", resolve_then_swap)
    with fails("BAD_DATA", match="'data/w.bin'"):
        await engine.load(source)


async def test_a_model_that_is_a_link_may_have_its_weights_beside_the_real_file(engine, tmp_path):
    links = {"view/model.onnx": "m/model.onnx", "view/data": "m/data"}
    lay_out(tmp_path, "m", "m/data/w.bin", links)
    await assert_answers(engine, tmp_path / "view/model.onnx")


@pytest.mark.parametrize("swapped", ["m", "m/model.onnx"])
async def test_a_link_in_place_of_a_model_that_was_read_opens_no_folder(
    engine, tmp_path, monkeypatch, swapped
):
    path = lay_out(
        tmp_path, "m", "private/data/w.bin", {"m/data": "private/data", "private/model.onnx": None}
    )
    real = os.path.realpath

    def swap_then_resolve(name, **options):
        if name == path.parent and not (tmp_path / "aside").exists():
            (tmp_path / swapped).rename(tmp_path / "aside")
            (tmp_path / swapped).symlink_to(tmp_path / swapped.replace("m", "private", 1))
        return real(name, **options)

    monkeypatch.setattr(os.path, "realpath", swap_then_resolve)
    with fails("BAD_STATE", match="changed while it was being loaded"):
        await engine.load(path)


@pytest.mark.parametrize("disguise", ["a tensor too", "no type"])
async def test_a_branch_in_disguise_reads_nothing_from_the_working_folder(
    engine, tmp_path, monkeypatch, disguise
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("private!")
    source = models.parse(
        """g (bool c) => (uint8[8] y) { y = If(c) <
            then_branch = a () => (uint8[8] p) { p = Identity(w) },
            else_branch = b () => (uint8[1] q) { q = Constant<value = uint8[1] {1}>() }> }"""
    )
    branch = source.graph.node[0].attribute[0]
    weights = branch.g.initializer.add(name="w", dims=[8], data_type=onnx.TensorProto.UINT8, data_location=1)
    weights.external_data.add(key="location", value="notes")
    if disguise == "no type":
        branch.ClearField("type")
    else:
        branch.t.name = "decoy"
    with fails("BAD_DATA", match="external file 'notes'|damaged: its attribute 'then_branch'"):
        await engine.load(source.SerializeToString())
