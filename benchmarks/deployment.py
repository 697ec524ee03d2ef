"""Time a model and its student where they are used: `python benchmarks/deployment.py TEACHER STUDENT`.

Both are checkpoints whose data is still in place. OpenVINO is timed too, if it is installed.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scale import measure
from speed import time_tables

PARTS = ("mosaic", "commands", "runtimes")
IMAGES = {"teacher": 30, "student": 1000}
MOSAIC_SIDE = 20_000
TIMED_SECONDS = 5
Runtime = Callable[[np.ndarray], np.ndarray]


def validation_images(checkpoint: Path) -> list[np.ndarray]:
    from semiseg.datamodules import SegmentationData
    from semiseg.io.images import read_image
    from semiseg.model import Model
    from semiseg.workflows.stored_data import inherit_settings

    data = SegmentationData(**inherit_settings({}, Model(checkpoint).record.data))
    data.scan()
    images = [read_image(sample.file) for sample in data.catalog.val[:10]]
    return [image for image in images if image.shape == images[0].shape]


def runtimes(path: Path) -> Iterator[tuple[str, Runtime]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.process_cpu_count()
    session = onnxruntime.InferenceSession(path, options)
    yield "ONNX Runtime", lambda image: session.run(["labels"], {"image": image[None]})[0][0]
    if find_spec("openvino"):
        import openvino

        compiled = openvino.Core().compile_model(path, "CPU")
        yield "OpenVINO", lambda image: compiled(image[None])["labels"][0]


def time_exports(checkpoints: dict[str, Path], folder: Path) -> None:
    import semiseg

    for name, checkpoint in checkpoints.items():
        images = validation_images(checkpoint)
        expected = np.stack(semiseg.Model(checkpoint)(list(images)))
        path = semiseg.export(
            checkpoint, folder / f"{name}.onnx", size=images[0].shape[:2], probabilities=False
        )
        for runtime, run in runtimes(path):
            agreement = (np.stack([run(image) for image in images]) == expected).mean()
            seconds: list[float] = []
            while sum(seconds) < TIMED_SECONDS:
                start = time.perf_counter()
                run(images[len(seconds) % len(images)])
                seconds.append(time.perf_counter() - start)
            print(
                f"The {name} in {runtime}: {1000 * statistics.median(seconds):.1f} ms an image, "
                f"{path.stat().st_size / 1e6:.1f} MB, {agreement:.2%} of the pixels as in predict"
            )


def write_mosaic(path: Path, checkpoint: Path) -> None:
    import rasterio

    images = validation_images(checkpoint)
    strip = np.hstack(images * (1 + MOSAIC_SIDE // (len(images) * images[0].shape[1])))[:, :MOSAIC_SIDE]
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 4_000_000)}
    shape = {"height": MOSAIC_SIDE, "width": MOSAIC_SIDE, "count": strip.shape[2], "dtype": strip.dtype}
    with rasterio.open(path, "w", tiled=True, **place, **shape) as mosaic:
        for top in range(0, MOSAIC_SIDE, len(strip)):
            rows = strip[: MOSAIC_SIDE - top]
            mosaic.write(rows.transpose(2, 0, 1), window=((top, top + len(rows)), (0, MOSAIC_SIDE)))


def time_mosaic(student: Path, folder: Path) -> None:
    # In a process of its own, as a child's peak memory starts from its parent's.
    writer = get_context("spawn").Process(target=write_mosaic, args=(folder / "mosaic.tif", student))
    writer.start()
    writer.join()
    files = ["--ckpt_path", student, "--input", folder / "mosaic.tif", "--output", folder / "masks"]
    measure(f"The student on a GeoTIFF of {MOSAIC_SIDE:,} x {MOSAIC_SIDE:,}", "predict", *files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("teacher", type=Path)
    parser.add_argument("student", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    checkpoints = {"teacher": options.teacher, "student": options.student}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SEMISEG_CACHE"] = tempfile.mkdtemp(dir=folder)
        if "mosaic" in options.only:
            time_mosaic(options.student, Path(folder))
        for name, checkpoint in checkpoints.items() if "commands" in options.only else ():
            jobs = ("bare network", "predict", "validate")
            rows = [(job, True, "inference", (checkpoint, job, IMAGES[name])) for job in jobs]
            time_tables({f"The {name}, on {IMAGES[name]:,} images": rows})
        if "runtimes" in options.only:
            time_exports(checkpoints, Path(folder))


if __name__ == "__main__":
    main()
