"""An HTTPS proxy that answers for every host itself, so that real host names stay on loopback."""

import ssl
import threading
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.servers.base import Server

PEM = serialization.Encoding.PEM


class Tunnel(Server):
    def __init__(self, folder):
        super().__init__(self.route)
        self.folder, self.key = folder, ec.generate_private_key(ec.SECP256R1())
        self.ca_bundle = folder / "authority.pem"
        self.ca_bundle.write_bytes(self.certificate("authority"))
        self.contexts, self.making = {}, threading.Lock()
        self.serve = None
        """Takes each request, with its `host`."""
        self.hosts = []

    def route(self, request):
        if request.command != "CONNECT":
            self.hosts.append(request.host)
            return self.serve(request)
        request.host = request.path.partition(":")[0]
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        context = self.context(request.host)
        request.request = context.wrap_socket(request.connection, server_side=True)
        request.setup()
        request.close_connection = False
        return None

    def context(self, host):
        with self.making:
            if host not in self.contexts:
                key = self.key.private_bytes(
                    PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
                )
                (self.folder / host).write_bytes(key + self.certificate(host))
                self.contexts[host] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                self.contexts[host].load_cert_chain(self.folder / host)
            return self.contexts[host]

    def certificate(self, host):
        def name(text):
            return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text[:64])])

        now, public = datetime.now(), self.key.public_key()
        day, is_authority = timedelta(days=1), host == "authority"
        builder = x509.CertificateBuilder(
            name("authority"), name(host), public, x509.random_serial_number(), now - day, now + day
        )
        for extension, critical in [
            (x509.BasicConstraints(is_authority, None), True),
            (x509.KeyUsage(True, *[False] * 4, is_authority, *[False] * 3), True),
            (x509.SubjectAlternativeName([x509.DNSName(host)]), False),
            (x509.SubjectKeyIdentifier.from_public_key(public), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(public), False),
        ]:
            builder = builder.add_extension(extension, critical)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(PEM)
