"""DVH metrics in the usual notation, which AAPM TG-263 sets down: D95%, D0.03cc, V20Gy, V20Gy[cc], Dmean."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from decimal import Decimal

from dicomnode.errors import Refusal

UNITS = {"gy": "Gy", "cgy": "cGy", "%": "%", "cc": "cc", "cm3": "cc", "cm³": "cc", "ccm": "cc", "ml": "cc"}
DOSE_UNITS, VOLUME_UNITS = ("Gy", "cGy", "%"), ("%", "cc")  # the first is the default
LONGEST = 40  # characters
_UNIT = "|".join(sorted(UNITS, key=len, reverse=True))
_NOTATION = re.compile(
    rf"(?:d?(?P<word>mean|min|max|median)(?:imum)?(?:dose)?|(?P<kind>dc?|c?v)(?P<at>\d*[.,]?\d+)(?P<of>{_UNIT})?)"
    rf"(?:\[(?P<unit>{_UNIT})\]|\((?P<round>{_UNIT})\))?"
)


def amount(number: str, unit: str) -> float:
    """Digits with a decimal point or comma. Only cGy and cc run into thousands, which some write as 4.500."""
    point = {"cGy": r"|\.\d{3}", "cc": r"|\.\d\d0"}.get(unit, "")
    if re.fullmatch(rf"[1-9]\d{{0,2}}(?:,\d{{3}}{point})", number):
        mark = "comma" if "," in number else "point"
        raise Refusal(
            f"The {mark} in '{number}' could mark decimals or thousands. Write the number without it, or with fewer "
            "decimals."
        )
    if (value := float(number.replace(",", "."))) >= 1e6:
        raise Refusal(f"'{number[:20]}' is too large for a dose or a volume. Check its digits.")
    return value


def plain(value: float) -> str:
    """Without an exponent, which the notation does not have."""
    return f"{Decimal(f'{value:.10g}'):f}"


@dataclass(frozen=True)
class Metric:
    """A dose in % is of the prescription, and a volume in % of the ROI's part in the dose grid."""

    kind: str  # Dmean, Dmin, Dmax; D and V for the hottest part of the ROI, DC and CV for the coldest
    at: float = 0.0
    of: str = ""  # the unit of `at`
    unit: str = "Gy"  # of the value

    @classmethod
    def parse(cls, text: str) -> Metric:
        """Whatever the letter case, spaces and decimal mark."""
        text = " ".join(text.split())
        found = _NOTATION.fullmatch(re.sub(r"(?<!\d)[ _]+|[ _]+(?![\d _])", "", text[:LONGEST].casefold()))
        if found is None or len(text) > LONGEST:
            raise Refusal(
                f"{text[:LONGEST]!r} is not a DVH metric. Write it like Dmean, D95%, D0.03cc, V20Gy or V20Gy[cc]."
            )
        if word := found["word"]:
            metric = cls("D", 50, "%") if word == "median" else cls(f"D{word}")
        else:
            metric = cls._at(text, found["kind"].upper(), found["at"], UNITS.get(found["of"], ""))
        return metric.in_unit(UNITS.get(found["unit"] or found["round"], metric.unit))

    @classmethod
    def _at(cls, text: str, kind: str, number: str, of: str) -> Metric:
        at, is_volume = amount(number, of), "V" in kind
        if is_volume and not of:
            raise Refusal(f"'{text}' could be in gray or in percent. Write {kind}{number}Gy or {kind}{number}%.")
        if not of and (at < 1 or at > 100):  # D95 is a percentage everywhere, but D0.03 is rarely one
            raise Refusal(f"'{text}' could be in cc or in percent. Write {kind}{number}cc or {kind}{number}%.")
        if (of := of or "%") not in (DOSE_UNITS if is_volume else VOLUME_UNITS):
            raise Refusal(f"'{text}' has the wrong unit: D is at a volume (% or cc), and V at a dose (Gy, cGy or %).")
        if not is_volume and of == "%" and at > 100:
            raise Refusal(f"'{text}' asks for more than the whole volume. Give at most 100%.")
        return cls(kind, at, of, "%" if is_volume else "Gy")

    def in_unit(self, unit: str) -> Metric:
        if unit not in self.units:
            raise Refusal(f"{self.name} cannot be given in {unit}. Use {' or '.join(self.units)}.")
        return replace(self, unit=unit)

    @property
    def is_volume(self) -> bool:
        return "V" in self.kind

    @property
    def units(self) -> tuple[str, ...]:
        return VOLUME_UNITS if self.is_volume else DOSE_UNITS

    @property
    def needs_prescription(self) -> bool:
        return (self.of if self.is_volume else self.unit) == "%"

    @property
    def name(self) -> str:
        at = f"{plain(self.at)}{self.of}" if self.of else ""
        return f"{self.kind}{at}{'' if self.unit == self.units[0] else f'[{self.unit}]'}"

    def gray_per_unit(self, prescription_gy: float | None) -> float:
        """Of the dose that the metric gives, or is taken at."""
        if not self.needs_prescription:
            return 0.01 if "cGy" in (self.of, self.unit) else 1.0
        if prescription_gy is None:
            raise Refusal(f"{self.name} is relative to the prescription. Give that with --prescription-gy.")
        return prescription_gy / 100


STANDARD = tuple(
    map(Metric.parse, ("Dmean", "Dmin", "Dmax", "D99%", "D98%", "D95%", "D50%", "D5%", "D2%", "D1%", "D0.03cc"))
)
