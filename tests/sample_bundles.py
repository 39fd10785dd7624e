"""Real bundles for the tests of reports. Each is made once in a process, and must not be changed."""

import contextlib
import functools
import io
from pathlib import Path

from opdrift.commands import main

UPSAMPLER = (Path(__file__).parents[1] / "examples/upsampler.py").read_text()
MARKUP = "</script><img src=x onerror=alert(1)> <!-- **b** | `c` ``` [d](e) $$f$$"
FORMULA = "=SUM(1,2)<b>"


def edited(*changes):
    code = UPSAMPLER
    for old, new in changes:
        assert old in code
        code = code.replace(old, new)
    return code


_RESIZE = 'mode="bilinear")'
_RETURN = "return torch.tanh(self.refine(features))"
_CHECKS = {
    "diverged": (UPSAMPLER, "xnnpack", 1),
    "int8": (UPSAMPLER, "tosa", 1),
    "ethos-u": (edited(("scale_factor=1.5", "scale_factor=2.0")), "ethos-u55-128", 0),
    "clean": (edited(("scale_factor=1.5", "scale_factor=2.0")), "xnnpack", 0),
    # One more convolution in front, and a longer file: every later id and line is another.
    "longer": (
        edited(
            ("import torch\n", "# A new line.\nimport torch\n"),
            ("self.decoder = Decoder()", "self.decoder = Decoder()\n        self.first = nn.Conv2d(3, 3, 1)"),
            ("return self.decoder(", "image = self.first(image)\n        return self.decoder("),
        ),
        "xnnpack",
        1,
    ),
    # The runtime has no kernel for a determinant.
    "crashed": (edited((_RETURN, "return torch.linalg.det(self.refine(features)[..., :4, :4])")), "xnnpack", 3),
    "markup": (
        edited(
            (_RESIZE, f"{_RESIZE}  # {MARKUP}"),
            ("self.decoder = Decoder()", f"self.add_module({FORMULA!r}, Decoder())"),
            ("self.decoder(", f"getattr(self, {FORMULA!r})("),
        ),
        "xnnpack",
        1,
    ),
    "other": (
        "import torch\n"
        "class Gate(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return torch.tanh(x) * torch.sigmoid(x)\n"
        "ModelUnderTest, ModelInputs = Gate().eval(), (torch.ones(2, 3),)\n",
        "xnnpack",
        0,
    ),
}


def made(tmp_path_factory, name):
    return _checked(tmp_path_factory.getbasetemp() / "sample-bundles" / name, *_CHECKS[name])


@functools.cache
def _checked(folder, code, target, status):
    folder.mkdir(parents=True, exist_ok=True)
    model = folder / ("gate.py" if folder.name == "other" else "upsampler.py")
    model.write_text(code)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        found = main(["check", str(model), "--target", target, "--out", str(folder / "bundle")])
    assert found == status, printed.getvalue()
    # Whoever gets a bundle does not have the model.
    model.unlink()
    return folder / "bundle"
