"""The answers of AWS and its look-alikes that moto does not give. Each wraps a handler."""

import re
from datetime import datetime, timedelta
from urllib.parse import unquote

SESSION_KEY, SESSION_SECRET, SESSION_TOKEN = "expresskey", "expresssecret", "expresssession"


def refuse(request, status, code, message="", headers=(), more=""):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message>{more}</Error>"
    return request.reply(status, body.encode(), headers)


def signed_with(request):
    """(key, region, service), from the URL or the header."""
    text = unquote(request.path) + (request.headers["Authorization"] or "")
    found = re.search(r"Credential=(\w+)/\d+/([\w-]+)/(\w+)/", text)
    return found.groups() if found else (None, None, None)


def to_bucket(forward, request, bucket):
    """Pass on a request whose host, or else whose path, names the bucket."""
    path = re.sub(r"^/[^/?]*", "", request.path) if request.host.startswith("s3") else request.path
    request.path = f"/{bucket}{path}"
    request.headers.replace_header("Host", "127.0.0.1")
    return forward(request)


def regional(forward, bucket, region, elsewhere):
    """Only the region's own host serves the bucket. `elsewhere` is what the others answer."""

    def handle(request):
        if request.host.endswith(f"s3.{region}.amazonaws.com"):
            if request.command == "HEAD" and ".tar" not in request.path:
                return request.reply(200, headers={"x-amz-bucket-region": region})
            if signed_with(request)[1] == region:
                return to_bucket(forward, request, bucket)
            code = "AuthorizationQueryParametersError"
            return refuse(request, 400, code, more=f"<Region>{region}</Region>")
        status, code, tells_region = elsewhere
        headers = {"Location": f"https://elsewhere.example{request.path}"}
        if tells_region or request.command == "HEAD":
            headers["x-amz-bucket-region"] = region
        return refuse(request, status, code, headers=headers)

    return handle


def express(forward, bucket, host):
    def handle(request):
        key, _, service = signed_with(request)
        if request.host != host or service != "s3express":
            return refuse(request, 403, "SignatureDoesNotMatch")
        if request.path.endswith("?session"):
            expiry = datetime.now().astimezone() + timedelta(minutes=5)
            session = (
                f"<CreateSessionResult><Credentials><SessionToken>{SESSION_TOKEN}</SessionToken>"
                f"<SecretAccessKey>{SESSION_SECRET}</SecretAccessKey>"
                f"<AccessKeyId>{SESSION_KEY}</AccessKeyId>"
                f"<Expiration>{expiry.isoformat()}</Expiration></Credentials></CreateSessionResult>"
            )
            return request.reply(200, session.encode())
        if key != SESSION_KEY or SESSION_TOKEN not in f"{request.path}{request.headers}":
            return refuse(request, 403, "AccessDenied")
        if not re.search(r"prefix=([^&]*%2F)?(&|$)", request.path) and "prefix=" in request.path:
            return refuse(request, 400, "InvalidRequest", "Prefixes must end in a delimiter")
        return to_bucket(forward, request, bucket)

    return handle


def requester_pays(forward):
    def handle(request):
        if "requester" not in (request.headers["x-amz-request-payer"] or request.path):
            return refuse(request, 403, "AccessDenied", "Access Denied")
        return forward(request)

    return handle


def look_alike(forward, kind):
    def handle(request):
        names = {name.lower() for name in request.headers}
        conditions = names & {"if-match", "if-none-match"} if request.command == "PUT" else set()
        has_checksum = any("checksum" in name or name == "x-amz-trailer" for name in names)
        if kind == "ceph" and conditions and '"' in request.headers.get("If-Match", ""):
            return refuse(request, 412, "PreconditionFailed")
        if kind == "unconditional" and conditions:
            return refuse(request, 501, "NotImplemented")
        if kind == "r2" and has_checksum:
            return refuse(request, 501, "NotImplemented", "Header 'x-amz-checksum-crc32'")
        if kind == "gcs":
            if has_checksum:
                return refuse(request, 403, "SignatureDoesNotMatch")
            for name in conditions:  # silently ignored
                del request.headers[name]
        return forward(request)

    return handle
