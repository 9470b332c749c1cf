"""`python -m flashinfer_lite`: try the operators, `run` an engine on them, `build`, or `info`."""

import argparse
import dataclasses
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from . import __version__, _demo, jit, stand_in
from .jit import cache, model_config, prebuild, recipes, toolchain


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        arguments.command(arguments)
    except (jit.BuildError, ValueError) as error:
        sys.exit(f"flashinfer_lite: {error}")


def _try_operators(arguments: argparse.Namespace) -> None:
    _demo.run(arguments.tokens, arguments.context)


def _run(arguments: argparse.Namespace) -> None:
    """Becomes the program, which so gets its own arguments, signals and exit status."""
    words = arguments.program[arguments.program[:1] == ["--"] :]
    if not words or words[0] in ("-h", "--help"):
        arguments.print_help()
        sys.exit(0 if words else 2)
    if words[0].startswith("-") or words[0].endswith(".py"):
        words = [sys.executable, *words]
    stand_in()
    try:
        os.execvp(words[0], words)
    except OSError as error:
        raise ValueError(
            f"the program is {words[0]!r}; expected a .py file, -m with a module, or a command "
            f"({error.strerror})"
        ) from None


def _build(arguments: argparse.Namespace) -> None:
    arguments.capabilities = arguments.capabilities or [
        capability for _, capability in _visible_gpus()
    ]
    if not arguments.capabilities:
        raise ValueError("no GPU is visible, so name the architectures, as in `--arch 80 90`.")
    fields = (field.name for field in dataclasses.fields(prebuild.Selection))
    given = {name: value for name in fields if (value := getattr(arguments, name))}
    if arguments.model:
        given = model_config.options_for(arguments.model) | given
    variants = prebuild.Selection(**given).variants()
    if arguments.list:
        for name, _, _, arch in variants:
            print(f"{name}_sm{arch}")
    else:
        libraries = prebuild.build(variants, arguments.jobs)
        print(f"The binding and {len(libraries)} kernel libraries are in {jit.cache_dir()}")


def _info(_: argparse.Namespace) -> None:
    def found(find: Callable[[], object]) -> object:
        try:
            return find()
        except jit.BuildError as error:
            return f"missing. {error}"

    gpus = [f"{name} (sm_{capability})" for name, capability in _visible_gpus()]
    rows = {
        "flashinfer_lite": __version__,
        "Python": platform.python_version(),
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'not included'})",
        "GPUs": ", ".join(gpus) or "none",
        "C++ compiler": found(toolchain.cxx),
        "nvcc": found(toolchain.cuda_toolkit),
        "ninja": found(toolchain.ninja_program),
        "sources": recipes.source_dir(),
    }
    # These come first, so that they are shown even if there is no cache folder.
    _print_rows(rows)

    folder = jit.cache_dir()
    sizes = [path.stat().st_size for path in folder.glob(f"*/{cache.LIBRARY_FILE}")]
    read_only = folder.exists() and not os.access(folder, os.W_OK)
    binding = cache.library_path(recipes.binding(recipes.package_sources()))
    rows = {
        "cache": f"{folder} (read-only)" if read_only else folder,
        "libraries": f"{len(sizes)} ({sum(sizes) / 2**20:.1f} MiB)",
        "binding": binding if binding.exists() else "not built yet",
    }
    _print_rows(rows)


def _print_rows(rows: dict[str, object]) -> None:
    for label, value in rows.items():
        print(f"{label:<17}{value}")


def _visible_gpus() -> list[tuple[str, int]]:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [(gpu.name, 10 * gpu.major + gpu.minor) for gpu in gpus]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _capability(text: str) -> int:
    match = re.fullmatch(r"(?:sm_?)?([89]|[1-9]\d)\.?(\d)a?", text)
    if match is None or not 80 <= int(match[1] + match[2]) < 200:
        raise argparse.ArgumentTypeError(f"{text!r} is not 80 or later, as in 80, 8.9 or sm_90a")
    return int(match[1] + match[2])


def _head_dims(text: str) -> tuple[int, int]:
    qk, _, v = text.partition("/")
    return _positive(qk), _positive(v or qk)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m flashinfer_lite",
        description="With no command, run decode, prefill and RMSNorm at Llama-3-8B's shapes and "
        "print each one's error and time.",
    )
    parser.set_defaults(command=_try_operators)
    parser.add_argument(
        "--tokens", type=_positive, help="prompt length (default: 4096, or 512 without a GPU)"
    )
    parser.add_argument(
        "--context", type=_positive, default=8192, help="keys in decode (default: %(default)s)"
    )
    commands = parser.add_subparsers()
    commands.add_parser("info", help="show the toolchain and the cache").set_defaults(command=_info)

    run = commands.add_parser(
        "run",
        help="run a program with this library as flashinfer and flash_attn",
        usage="python -m flashinfer_lite run (SCRIPT.py | -m MODULE | COMMAND) [ARGUMENT ...]",
        description="Run a program, and all its Python child processes, with `import flashinfer` "
        "and `import flash_attn` giving this library.",
        prefix_chars="\0",  # No word is an option of ours, so all of them reach the program.
        add_help=False,
    )
    run.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    run.set_defaults(command=_run, print_help=run.print_help)

    build = commands.add_parser(
        "build",
        help="build kernels ahead of use; needs no GPU",
        description="Build the kernels for every combination of these options.",
    )
    build.set_defaults(command=_build)
    build.add_argument(
        "--model",
        type=Path,
        help="a config.json or its folder; the other options then default to what serves it",
    )

    def add_list(flag: str, field: str, help: str, parse: Callable[[str], object] = str) -> None:
        metavar = flag.removeprefix("--").upper()
        build.add_argument(flag, dest=field, nargs="+", type=parse, metavar=metavar, help=help)

    add_list("--arch", "capabilities", "as in 80 89 90 120 (default: visible GPUs)", _capability)
    add_list("--dtype", "dtypes", "of queries, fp8 too, and of norm inputs (default: both 16-bit)")
    add_list("--head-dim", "head_dims", "as in 64 128 192/128 (default: 128)", _head_dims)
    add_list(
        "--kv-dtype", "kv_dtypes", "under 16-bit q: same (default), float8_e4m3fn, float8_e5m2"
    )
    add_list("--weight-dtype", "weight_dtypes", "of norms: same (default), float32")
    add_list("--norm-out-dtype", "norm_out_dtypes", "same (default), float8_e4m3fn, float8_e5m2")
    build.add_argument("--operators", nargs="+", choices=prebuild.OPERATORS, help="default: all")
    build.add_argument("--rope", action="store_true", help="also attention with ROPE_LLAMA")
    build.add_argument(
        "--modifiers",
        action="store_true",
        help="also attention with a soft cap, ALiBi, a mask or padding",
    )
    build.add_argument("--jobs", "-j", type=_positive, help="builds at once (default: all cores)")
    build.add_argument("--list", action="store_true", help="only name the kernel libraries")
    return parser


if __name__ == "__main__":
    main()
