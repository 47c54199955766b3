"""A throwaway certificate authority."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def issue(folder, *, name="127.0.0.1", days=1, passphrase=None):
    """Writes a new authority and one certificate from it. Returns arguments for `Tls`."""
    folder.mkdir(exist_ok=True)
    authority, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = x509.Name.from_rfc4514_string(f"CN=authority {folder.name}")
    now = datetime.datetime.now(datetime.UTC)

    def sign(subject, subject_key, extension, lifetime):
        return (
            x509.CertificateBuilder(
                issuer,
                subject,
                subject_key.public_key(),
                x509.random_serial_number(),
                now - datetime.timedelta(9),
                now + datetime.timedelta(lifetime),
            )
            .add_extension(extension, critical=False)
            .sign(authority, hashes.SHA256())
            .public_bytes(PEM)
        )

    host = x509.IPAddress(ipaddress.ip_address(name)) if name[0].isdigit() else x509.DNSName(name)
    subject = x509.Name.from_rfc4514_string("CN=node")
    lock = serialization.NoEncryption()
    if passphrase:
        lock = serialization.BestAvailableEncryption(passphrase)
    contents = {
        "ca": sign(issuer, authority, x509.BasicConstraints(ca=True, path_length=0), 1),
        "cert": sign(subject, key, x509.SubjectAlternativeName([host]), days),
        "key": key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, lock),
    }
    for role, pem in contents.items():
        (folder / f"{role}.pem").write_bytes(pem)
    return {role: str(folder / f"{role}.pem") for role in contents}
