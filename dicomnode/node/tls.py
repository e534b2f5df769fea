"""TLS as BCP 195 asks (PS3.15 B.12), with a certificate on both sides."""

import ssl
from datetime import datetime
from pathlib import Path

from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from dicomnode.errors import Refusal
from dicomnode.node.sections import Tls

CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20:DHE+AESGCM"  # of TLS 1.2; those of 1.3 are all sound


def context(tls: Tls, as_server: bool) -> ssl.SSLContext:
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if as_server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version, made.verify_mode = ssl.TLSVersion.TLSv1_2, ssl.CERT_REQUIRED
    made.set_ciphers(CIPHERS)
    try:
        made.load_verify_locations(tls.authorities)
    except OSError as error:
        raise Refusal(f"tls.authorities, {tls.authorities}, cannot be used: {why(error)}. Give PEM.") from error
    identify(made, tls.certificate, tls.key, "tls")
    return made


def identify(made: ssl.SSLContext, certificate: Path, key: Path, table: str) -> None:
    try:
        made.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise Refusal(
            f"{table}.certificate and {table}.key, {certificate} and {key}, cannot be used: {why(error)}. Give a "
            "certificate and its own key, in PEM, without a passphrase."
        ) from error


def expiry(tls: Tls) -> datetime:
    return min(each.not_valid_after_utc for each in x509.load_pem_x509_certificates(tls.certificate.read_bytes()))


def serves_both_sides(tls: Tls) -> bool:
    own = x509.load_pem_x509_certificates(tls.certificate.read_bytes())[0]
    limits = [extension.value for extension in own.extensions if isinstance(extension.value, x509.ExtendedKeyUsage)]
    return all({ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH} <= set(uses) for uses in limits)


def why(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message.rstrip(".")
    if isinstance(error, ssl.SSLError):
        return (error.reason or "not PEM, or locked by a passphrase").replace("_", " ").lower()
    return error.strerror or "no answer in time"
