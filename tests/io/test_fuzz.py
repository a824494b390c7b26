"""A corrupt file is read or rejected with `InputError`, within a memory limit."""

import gzip
import io
import re
import tracemalloc
import zipfile
from functools import cache

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from altmin import CompletionModel, InputError
from altmin.core.lowrank import LowRank
from altmin.imaging import Optics
from altmin.io.images.kspace import read_scan
from altmin.io.options import ReadOptions
from altmin.io.storage.checkpoint import Checkpoint
from altmin.io.tables.files import read_observed
from altmin.io.variables import open_variables

TRIAL_COUNT = 30
MAX_BYTES = 200 * 2**20
OVERSIZED_SHAPE = 20_000, 20_000
OVERSIZED_HEADER = {"descr": "<f8", "fortran_order": False, "shape": OVERSIZED_SHAPE}
MATRIX = np.arange(1.0, 31).reshape(6, 5) ** 1.5
INVALID_TOKENS = (
    b"",
    b"0",
    b"-1",
    b"1e999",
    b"nan",
    b"2.5",
    b"x",
    b'"',
    b"[]",
    b"9" * 11,
    b"9" * 400,
)
ARRAY_MUTATIONS = (
    lambda a: a[None],
    lambda a: a.reshape(-1)[:0],
    lambda a: a.reshape(-1)[1:],
    lambda a: a.reshape(-1)[0],
    lambda a: a.astype(str),
    lambda a: np.full(a.shape, np.nan),
    lambda a: np.full(a.shape, -1),
    lambda a: np.full(a.shape, 10**11),
)
SPACE = "<matrixSize><x>4</x><y>3</y><z>1</z></matrixSize>"
SPACE += "<fieldOfView_mm><x>8</x><y>6</y><z>5</z></fieldOfView_mm>"
XML = f"<h><encoding><encodedSpace>{SPACE}</encodedSpace><reconSpace>{SPACE}</reconSpace>"
XML += "<trajectory>cartesian</trajectory></encoding></h>"
MATRIX_MARKET = b"%%MatrixMarket matrix coordinate real general\n3 4 3\n1 1 2.5\n2 3 1e2\n3 4 -1\n"
LONG = b'user,item,rating\n1,"a",2.5\n1,b,3\n2,a,4\n3,b,1\n'
OPTICS = b"wavelength_nm = 520\nna = 0.1\npixel_um = 1.5\nheight_mm = 80\nslide_mm = 1\n"
OPTICS += b"[leds_mm]\nside = 3\npitch_mm = 4\norder = 'rows'\noffset_mm = [0, 1]\n"
MODEL = {
    "altmin_kind": "completion model",
    "format_version": 1,
    "verdict": "exact",
    "reason": "",
    "row_slots": np.arange(5),
    "col_slots": np.arange(4),
    "solved_shape": [5, 4],
    "left": MATRIX[:, :2],
    "right": MATRIX[:5, 2:4],
    "bounds": [0.0, 9.0],
    "left_covariance": np.ones((6, 2)),
    "right_covariance": np.ones((5, 2)),
    "scales": np.ones(5),
    "noise": np.ones(5),
    "col_counts": np.ones(4, int),
    "row_ids": np.arange(5),
    "seen_starts": np.arange(6),
    "seen_cols": np.zeros(5, np.uint32),
}


def serialize(write, *content, **keywords):
    write(stream := io.BytesIO(), *content, **keywords)
    return stream.getvalue()


def corrupt_bytes(content, rng):
    """Truncate `content`, overwrite some of its bytes, or replace one token."""
    offset, tokens = rng.integers(len(content)), list(re.finditer(rb"[\d.]+|[a-z]{3,}", content))
    match rng.integers(4 if tokens else 2):
        case 0:
            return content[:offset]
        case 1:
            count = rng.choice([1, 1, 4])
            return content[:offset] + rng.bytes(count) + content[offset + count :]
    token = tokens[rng.integers(len(tokens))]
    return (
        content[: token.start()]
        + INVALID_TOKENS[rng.integers(len(INVALID_TOKENS))]
        + content[token.end() :]
    )


def mutate_bytes(content):
    return lambda path, rng: path.write_bytes(corrupt_bytes(content, rng) if rng else content)


def mutate_members(content):
    """Return a writer that corrupts an npz container, or one member with a valid checksum."""

    def write(path, rng):
        if not rng or rng.random() < 0.3:
            return mutate_bytes(content)(path, rng)
        with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(path, "w") as target:
            mutated_name = rng.choice(source.namelist())
            for name in source.namelist():
                member = source.read(name)
                if name == mutated_name and rng.random() < 0.3:
                    member = corrupt_bytes(member, rng)
                elif name == mutated_name:
                    member = serialize(
                        np.save, rng.choice(ARRAY_MUTATIONS)(np.load(io.BytesIO(member)))
                    )
                target.writestr(name, member)

    return write


def write_cfl(path, rng):
    mutate_bytes(b"# Dimensions\n3 5 1 2 1\n")(path.with_suffix(".hdr"), rng)
    MATRIX.astype(np.complex64).tofile(path)


def write_fastmri(path, rng):
    datasets = {"kspace": MATRIX[None] + 0j, "mask": np.ones(5), "ismrmrd_header": XML.encode()}
    if rng and (name := rng.choice(list(datasets))) == "ismrmrd_header":
        datasets[name] = corrupt_bytes(datasets[name], rng)
    elif rng:
        datasets[name] = rng.choice(ARRAY_MUTATIONS)(datasets[name])
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, dataset in datasets.items():
            dataset = np.asarray(dataset)
            file[name] = dataset.astype(bytes) if dataset.dtype.kind == "U" else dataset


def create_ismrmrd_writer(xml):
    def write(path, rng):
        records = np.zeros(3, pytest.importorskip("ismrmrd.hdf5").acquisition_dtype)
        head, text = records["head"], xml.encode()
        head["number_of_samples"], head["active_channels"], head["trajectory_dimensions"] = 4, 1, 2
        head["idx"]["kspace_encode_step_1"] = range(3)
        for index in range(3):
            records["data"][index] = records["traj"][index] = np.ones(8, np.float32)
        if rng and rng.random() < 0.6:
            text = corrupt_bytes(text, rng)
        elif rng:
            fields = [head["idx"][name] for name in head["idx"].dtype.names]
            fields += [head[name] for name in head.dtype.names if head[name].dtype == "u2"]
            fields[rng.integers(len(fields))][rng.integers(3)] = rng.choice([0, 3, 65535])
        with pytest.importorskip("h5py").File(path, "w") as file:
            file["dataset/xml"], file["dataset/data"] = np.array([text]), records

    return write


def read_checkpoint(path):
    return Checkpoint(path, {"rank": 2}, np.random.default_rng(0), {})


@cache
def create_checkpoint_bytes(directory):
    read_checkpoint(directory / "whole").save([LowRank(MATRIX, MATRIX), {"step": np.int64(3)}])
    return (directory / "whole").read_bytes()


def write_checkpoint(path, rng):
    mutate_members(create_checkpoint_bytes(path.parent))(path, rng)


def load_entries(path):
    return read_observed(path, ReadOptions()).to_labeled_entries()


def load_variables(path):
    return [read() for read in open_variables(path).values()]


def load_scan(path):
    return read_scan(path, {})


def load_predictions(path):
    return CompletionModel.load(path).predict([0, 9], [1, 2])


SPARSE = sp.csr_array(np.triu(MATRIX))
FILES = {
    "long.csv": (mutate_bytes(LONG), load_entries),
    "long.csv.gz": (mutate_bytes(gzip.compress(LONG, mtime=0)), load_entries),
    "wide.csv": (mutate_bytes(b"id;a;b;c;d\nx;1,5;2;;4\ny;3;NA;5;6\nz;7;8;9,25;1\n"), load_entries),
    "sparse.mtx": (mutate_bytes(MATRIX_MARKET), load_entries),
    "sparse.mtx.gz": (mutate_bytes(gzip.compress(MATRIX_MARKET, mtime=0)), load_entries),
    "dense.mtx": (
        mutate_bytes(b"%%MatrixMarket matrix array real symmetric\n2 2\n1\n2\n3\n"),
        load_entries,
    ),
    "dense.npy": (mutate_bytes(serialize(np.save, MATRIX[:2, :3])), load_entries),
    "dense.npz": (mutate_members(serialize(np.savez_compressed, X=MATRIX)), load_entries),
    "rows.npz": (mutate_members(serialize(sp.save_npz, SPARSE)), load_entries),
    "listed.npz": (mutate_members(serialize(sp.save_npz, SPARSE.tocoo())), load_entries),
    "problem.npz": (mutate_members(serialize(sp.save_npz, SPARSE)), load_variables),
    "model.npz": (mutate_members(serialize(np.savez, **MODEL)), load_predictions),
    "checkpoint": (write_checkpoint, lambda path: read_checkpoint(path).restore_rng()),
    "problem.mat": (
        mutate_bytes(serialize(scipy.io.savemat, {"A": SPARSE, "y": [1.0]})),
        load_variables,
    ),
    "scan.npz": (mutate_members(serialize(np.savez, kspace=MATRIX + 0j, sens=MATRIX)), load_scan),
    "scan.cfl": (write_cfl, load_scan),
    "fastmri.h5": (write_fastmri, load_scan),
    "grid.mrd": (create_ismrmrd_writer(XML), load_scan),
    "radial.mrd": (create_ismrmrd_writer(XML.replace("cartesian", "radial")), load_scan),
    "optics.toml": (mutate_bytes(OPTICS), Optics.from_toml),
}


def get_error_message(read, path):
    """Return the message of any `InputError`, and assert that peak memory is below `MAX_BYTES`."""
    tracemalloc.start()
    try:
        read(path)
    except InputError as error:
        return str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MAX_BYTES


@pytest.mark.parametrize("name", FILES)
def test_a_corrupt_file_is_read_or_rejected(name, tmp_path):
    (write, read), path, rejection_count = FILES[name], tmp_path / name, 0
    write(path, None)
    read(path)
    for seed in range(TRIAL_COUNT):
        write(path, np.random.default_rng(seed))
        rejection_count += bool(get_error_message(read, path))
    assert rejection_count


@pytest.mark.parametrize("end", [b" ", b"\r", b""])
def test_matrix_market_needs_no_trailing_newline(end, write_file):
    assert load_entries(write_file(MATRIX_MARKET[:-1] + end, "open.mtx")).values.tolist() == [
        2.5,
        100,
        -1,
    ]


def test_an_unknown_matlab_element_is_rejected(write_file):
    content = serialize(scipy.io.savemat, {"y": [1.0]})
    assert "damaged" in get_error_message(
        load_variables, write_file(content[:-16] + b"\xc8" + content[-15:], "y.mat")
    )


def test_index_pointers_that_end_in_zero_are_rejected(write_file):
    indptr = SPARSE.tocsc().indptr.astype(np.int32).tobytes()
    content = serialize(scipy.io.savemat, {"A": SPARSE}).replace(indptr, indptr[:-4] + bytes(4))
    assert "decrease" in get_error_message(load_variables, write_file(content, "A.mat"))


def write_oversized_file(path):
    """Write a small file that declares a gigabyte or more."""
    header = serialize(np.lib.format.write_array_header_1_0, OVERSIZED_HEADER)
    match path.name:
        case "dense.npy":
            path.write_bytes(header)
        case "dense.npz" | "sparse.npz":
            with zipfile.ZipFile(path, "w") as archive:
                for name in ["X"] if path.stem == "dense" else ["data", "format", "shape"]:
                    archive.writestr(f"{name}.npy", header)
                    archive.filelist[-1].file_size += 2**32 * (path.stem == "dense")
        case "sparse.mat":
            scipy.io.savemat(path, {"A": sp.csc_array(([1.0], ([0], [0])), (2**31 - 1, 1))})
        case "square.mat":
            scipy.io.savemat(path, {"A": sp.eye_array(20_000, format="csc")})
        case "cells.mat":
            content = serialize(scipy.io.savemat, {"A": np.ones((3, 5), object)})
            path.write_bytes(
                content.replace(np.int32([3, 5]).tobytes(), np.int32(OVERSIZED_SHAPE).tobytes())
            )
        case "scan.h5" | "new.mat":
            with pytest.importorskip("h5py").File(path, "w", userblock_size=512) as file:
                file.create_dataset("kspace", OVERSIZED_SHAPE, float, chunks=True)
            with path.open("r+b") as stream:
                stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
        case "scan.cfl":
            write_cfl(path, None)
            path.with_suffix(".hdr").write_text("# Dimensions\n20000 20000\n")
        case "scan.mrd":
            create_ismrmrd_writer(re.sub(">[34]<", ">20000<", XML))(path, None)


@pytest.mark.parametrize(
    "name",
    [
        "dense.npy",
        "dense.npz",
        "sparse.npz",
        "sparse.mat",
        "square.mat",
        "cells.mat",
        "new.mat",
        "scan.h5",
        "scan.cfl",
        "scan.mrd",
    ],
)
def test_an_oversized_shape_is_rejected_before_allocation(name, tmp_path):
    write_oversized_file(tmp_path / name)
    assert re.search("claims|calls for|truncated", get_error_message(load_scan, tmp_path / name))


@pytest.mark.parametrize("sizes", [b"3 4 400000000", b"2000000000 4 3"])
def test_an_oversized_matrix_market_header_is_rejected(sizes, write_file):
    assert "claims" in get_error_message(
        load_entries, write_file(MATRIX_MARKET.replace(b"3 4 3", sizes), "huge.mtx")
    )
