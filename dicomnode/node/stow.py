"""A DICOMweb destination (STOW-RS, PS3.18 10.5)."""

import ssl
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset, dcmread, dcmwrite
from urllib3.exceptions import MaxRetryError

from dicomnode.dicom.encoding import parse
from dicomnode.dicom.values import items, referenced
from dicomnode.errors import Refusal
from dicomnode.node.answers import Answer, answer_to
from dicomnode.node.config import Config
from dicomnode.node.network import CONNECTING_SECONDS, Stalled, Unavailable
from dicomnode.node.sections import Destination
from dicomnode.pipelines.typed import read_bytes

JSON = "application/dicom+json"
TIMEOUT = CONNECTING_SECONDS, 120
FOR_GOOD = 400, 409, 413, 415, 422  # the object's fault


def store(paths: Sequence[Path], config: Config, to: Destination) -> Generator[Answer, None, None]:
    with _session(config, to) as session:
        client = DICOMwebClient(to.where, session, timeout=TIMEOUT)
        client.set_http_retry_params(retry=False)  # the outbox does that
        for path in paths:
            answer = _post(client, dataset := _as_file(path))
            if answer.refusal and dataset.file_meta.TransferSyntaxUID.is_compressed and dataset.Modality == "SEG":
                dataset.decompress(generate_instance_uid=False)
                answer = _post(client, dataset)
            yield answer


def echo(config: Config, to: Destination) -> None:
    """DICOMweb has no C-ECHO, so this asks for a study that cannot exist. A server that only stores says 405 or 501."""
    with _session(config, to) as session:
        found = session.get(f"{to.where}/studies?StudyInstanceUID=2.25.0", timeout=TIMEOUT)
        if not found.ok and found.status_code not in (405, 501):
            raise Unavailable(_meaning(found.status_code))


def authorization(file: Path | None) -> str | None:
    """Read at each use, so that a token can be renewed while the node runs."""
    if file is None:
        return None
    words = read_bytes(file, str(file), 2**20).decode("utf-8-sig", "replace").split()
    if len(words) != 2 or not all(word.isascii() and word.isprintable() for word in words):
        raise Refusal(f"{file} must hold one line in ASCII: Bearer TOKEN, or Basic BASE64.")
    return " ".join(words)


def direct_session() -> requests.Session:
    """It goes to the configured address alone: through no proxy of the environment, and no redirect."""
    session, trusted = requests.Session(), ssl.get_default_verify_paths()
    session.trust_env, session.max_redirects = False, 0
    session.verify = trusted.cafile or trusted.capath or True  # the system's, where a hospital's own authority is
    return session


@contextmanager
def _session(config: Config, to: Destination) -> Iterator[requests.Session]:
    with direct_session() as session:
        session.headers["Accept"] = JSON
        if config.tls and config.secures(to):
            session.verify, session.cert = (
                str(config.tls.authorities),
                (str(config.tls.certificate), str(config.tls.key)),
            )
        try:
            if login := authorization(to.authorization_file):
                session.headers["Authorization"] = login
            yield session
        except Refusal as refusal:
            raise Unavailable(str(refusal).rstrip(".")) from refusal
        except requests.TooManyRedirects as error:
            raise Unavailable("it redirects elsewhere: check the url and the login") from error
        except requests.exceptions.SSLError as error:
            raise Unavailable(f"{to.where} does not answer in TLS: check the certificates on both sides") from error
        except requests.RequestException as error:
            if error.args and isinstance(error.args[0], MaxRetryError):  # there was no connection
                raise Unavailable(f"{to.where} does not answer") from error
            raise Stalled("it broke the connection off") from error


def _as_file(path: Path) -> Dataset:
    """With the preamble and file meta of PS3.10, which dicomweb-client writes only if the dataset has them."""
    dcmwrite(stream := BytesIO(), parse(path), enforce_file_format=True)
    stream.seek(0)
    return dcmread(stream)


def _post(client: DICOMwebClient, dataset: Dataset) -> Answer:
    status = 200
    try:
        try:
            outcome = client.store_instances([dataset])
        except requests.HTTPError as error:
            assert error.response is not None
            if (status := error.response.status_code) not in FOR_GOOD:
                raise (Stalled if status == 500 else Unavailable)(_meaning(status)) from error
            has_reasons = error.response.headers.get("Content-Type", "").startswith(JSON)
            outcome = Dataset.from_json(error.response.text) if has_reasons else Dataset()
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Stalled("its answer is not DICOMweb's") from error
    for failure in items(outcome, "FailedSOPSequence"):
        answer = answer_to(dataset.SOPClassUID, failure.get("FailureReason") or 0xC000)
        return Answer(answer.refusal or answer.warning)
    if status != 200:
        return Answer(f"it answered HTTP {status} to {dataset.SOPClassUID.name}")
    if not referenced(outcome, "ReferencedSOPSequence"):  # a login page also answers 200
        raise Unavailable("its answer does not confirm the object: check the url")
    return answer_to(dataset.SOPClassUID, outcome.ReferencedSOPSequence[0].get("WarningReason") or 0)


def _meaning(status: int) -> str:
    advice = {401: ": check the login", 403: ": check the login", 404: ": check the url", 405: ": check the url"}
    return f"it answers HTTP {status}{advice.get(status, '')}"
