"""Other encodings of the builders' files, and a node's receiver in this process."""

import struct
import subprocess
from contextlib import contextmanager

import numpy as np
import pydicom
from pydicom import uid
from pynetdicom import AE

from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.network import PREPARED
from dicomnode.node.overview import status
from dicomnode.node.receiver import Receiver
from dicomnode.node.review import review_due
from tests.builders import item, save
from tests.real_data import program
from tests.servers import LOOPBACK, free_port, wait_for

UNDEFINED = 0xFFFFFFFF


def element(tag, value=b"", length=None):
    """In Implicit VR Little Endian."""
    return struct.pack("<HHL", tag >> 16, tag & 0xFFFF, len(value) if length is None else length) + value


def sequence(tag, entries):
    return element(tag, b"".join(element(0xFFFEE000, entry) for entry in entries))


def nested(tag, depth, defined):
    if not defined:
        opening = element(tag, length=UNDEFINED) + element(0xFFFEE000, length=UNDEFINED)
        return opening * depth + (element(0xFFFEE00D) + element(0xFFFEE0DD)) * depth
    sizes = range(16 * (depth - 1), -1, -16)
    return b"".join(element(tag, length=size + 8) + element(0xFFFEE000, length=size) for size in sizes)


def meta_and_body(path):
    content = path.read_bytes()
    start = 144 + int.from_bytes(content[140:144], "little")
    return content[:start], content[start:]


def meta_for(syntax):
    value = syntax.encode() + b"\0" * (len(syntax) % 2)
    named = b"\2\0\x10\0UI" + struct.pack("<H", len(value)) + value
    return bytes(128) + b"DICM\2\0\0\0UL\4\0" + struct.pack("<L", len(named)) + named


def convert(path, tool, *options):
    """In place, by DCMTK: one file, or all in a folder."""
    for file in sorted(path.rglob("*.dcm")) if path.is_dir() else [path]:
        subprocess.run([program(tool), *options, file, file], check=True)


def compress(path, syntax, **options):
    for file in sorted(path.rglob("*.dcm")) if path.is_dir() else [path]:
        dataset = pydicom.dcmread(file)
        dataset.compress(syntax, generate_instance_uid=False, **options)
        dataset.save_as(file)


def relabel(path, syntax, frames):
    """With those bytes as its compressed frames."""
    dataset = pydicom.dcmread(path)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = pydicom.encaps.encapsulate(frames)
    dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.save_as(path)


def enhanced(folder, slices, parts=1, sop_class=uid.EnhancedCTImageStorage, **attributes):
    """Replaces a folder's slices by multi-frame objects, with the frames shuffled and every other one rescaled."""
    for file in folder.iterdir():
        file.unlink()
    first = slices[0]
    common = {e.keyword: e.value for e in first if e.tag.group < 0x7FE0}
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SOPClassUID", "SOPInstanceUID"):
        del common[keyword]
    intercept, _ = common.pop("RescaleIntercept"), common.pop("RescaleSlope")
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=first.ImageOrientationPatient)],
        PixelMeasuresSequence=[item(PixelSpacing=first.PixelSpacing)],
        CTXRayDetailsSequence=[item(KVP=120)],
    )
    objects = []
    for part, numbers in enumerate(np.array_split(np.arange(len(slices)), parts)):
        numbers = np.random.default_rng(0).permutation(numbers).tolist()
        factors = [1 + number % 2 for number in numbers]
        own = [
            item(
                FrameContentSequence=[item(StackID="1", InStackPositionNumber=number + 1)],
                PlanePositionSequence=[item(ImagePositionPatient=slices[number].ImagePositionPatient)],
                PixelValueTransformationSequence=[
                    item(RescaleIntercept=intercept, RescaleSlope=1 / factor, RescaleType="HU")
                ],
            )
            for number, factor in zip(numbers, factors, strict=True)
        ]
        pixels = b"".join((f * slices[n].pixel_array).tobytes() for n, f in zip(numbers, factors, strict=True))
        groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": own}
        groups |= {"NumberOfFrames": len(own), "PixelData": pixels}
        objects.append(save(folder / f"{part}.dcm", sop_class, "CT", common | groups | attributes))
    return objects


def height_of(reference, objects):
    """The z of the frame that an item references."""
    (found,) = [each for each in objects if each.SOPInstanceUID == reference.ReferencedSOPInstanceUID]
    assert reference.ReferencedSOPClassUID == found.SOPClassUID
    groups = found.PerFrameFunctionalGroupsSequence[reference.ReferencedFrameNumber - 1]
    return groups.PlanePositionSequence[0].ImagePositionPatient[2]


class Listening:
    def __init__(self, config, catalog):
        self.config, self.catalog = config, catalog

    def associate(self, *contexts):
        entity = AE()
        for sop_class, syntaxes in contexts:
            entity.add_requested_context(sop_class, syntaxes)
        return entity.associate(LOOPBACK, self.config.port, ae_title="DICOMNODE", evt_handlers=[PREPARED])

    def send(self, *files):
        """Each in its own transfer syntax. Returns the responses."""
        metas = map(pydicom.filereader.read_file_meta_info, files)
        association = self.associate(*{(m.MediaStorageSOPClassUID, m.TransferSyntaxUID) for m in metas})
        responses = [association.send_c_store(file) for file in files]
        association.release()
        return responses

    def cases(self):
        def reviewed():
            review_due(self.config, self.catalog)
            cases = status(self.catalog)["cases"]
            return not any(c["state"] == "receiving" for c in cases) and cases

        return wait_for(reviewed, "the review", 60)


@contextmanager
def listening(folder, **options):
    folder.mkdir(exist_ok=True)
    config = Config(port=free_port(), data_dir=folder, quiet_seconds=0.001, **options)
    catalog = Catalog(folder, True, config.database)
    receiver = Receiver(config, catalog)
    receiver.listener.start()
    try:
        yield Listening(config, catalog)
    finally:
        receiver.listener.stop()
        catalog.engine.dispose()
