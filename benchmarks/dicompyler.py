"""The peer for DVHs: dicompyler-core at its defaults, from the files to each ROI's metrics."""

import logging
import sys

import pydicom
import pydicom.dicomio

from benchmarks.running import computing


def main() -> None:
    pydicom.dicomio.read_file = pydicom.dcmread  # which pydicom 3 has dropped
    from dicompylercore import dvhcalc

    logging.disable()
    dvhcalc.get_dvh(*sys.argv[1:], 1)  # so that all that it loads on first use is there
    with computing():
        structures, dose = map(pydicom.dcmread, sys.argv[1:])
        for roi in structures.StructureSetROISequence:
            found = dvhcalc.get_dvh(structures, dose, roi.ROINumber)
            print(roi.ROIName, found.mean, found.statistic("D95") if found.volume else None)


if __name__ == "__main__":
    main()
