"""AWS's sources of credentials. MinIO issues and checks the keys; stand-ins hand them over."""

import contextlib
import hashlib
import json
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from botocore.config import Config

from tests.support.checkpoints import MIB
from tests.support.command import load, plan, run
from tests.support.loopback_service import Service, dead_host, failing_at_first, refused_in_secrecy
from tests.support.oracle import assert_shards

ROLE = "arn:aws:iam::123456789012:role/reader"
ROLES = "/latest/meta-data/iam/security-credentials/"


class Aws(Service):
    """STS for web identities, the container endpoint and IMDSv2."""

    def __init__(self, s3, sts, folder):
        super().__init__(self.serve)
        self.sts, self.folder, self.issued = sts, folder, []
        self.root_keys = {k: v for k, v in s3.env.items() if "KEY" in k}
        self.token_file = folder / "token"
        self.token_file.write_text("s3cret+1\n")
        self.env = {
            "AWS_ENDPOINT_URL": s3.endpoint,
            "AWS_CONFIG_FILE": str(folder / "config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "credentials"),
        }
        self.web_identity = {
            "AWS_ENDPOINT_URL_STS": self.url,
            "AWS_WEB_IDENTITY_TOKEN_FILE": str(self.token_file),
            "AWS_ROLE_ARN": ROLE,
        }
        self.container = {
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{self.url}/v1/credentials",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN": "outranked",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(self.token_file),
        }
        self.instance = {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": self.url,
            "AWS_EC2_METADATA_DISABLED": "false",
        }

    def issue(self, *statements):
        policy = {"Version": "2012-10-17", "Statement": statements}
        more = {"Policy": json.dumps(policy)} if statements else {}
        keys = self.sts.assume_role(RoleArn=ROLE, RoleSessionName="test", **more)["Credentials"]
        self.issued.append(keys | {"Expiration": f"{keys['Expiration']:%Y-%m-%dT%H:%M:%SZ}"})
        return self.issued[-1]

    def session(self, *statements):
        """The variables of a new session."""
        keys = self.issue(*statements)
        return {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }

    def serve(self, request):
        token = self.token_file.read_text().strip()
        if request.path == "/":
            assert "Authorization" not in request.headers
            assert request.form == {
                "Action": "AssumeRoleWithWebIdentity",
                "Version": "2011-06-15",
                "RoleArn": ROLE,
                "RoleSessionName": "weightlift",
                "WebIdentityToken": token,
            }
            text = "".join(f"<{name}>{value}</{name}>" for name, value in self.issue().items())
            action = request.form["Action"]
            for tag in ("Credentials", f"{action}Result", f"{action}Response"):
                text = f"<{tag}>{text}</{tag}>"
            return 200, text
        if request.path == "/latest/api/token":
            assert request.method == "PUT"
            assert 0 < int(request.headers["X-aws-ec2-metadata-token-ttl-seconds"]) <= 21600
            return 200, "s3cret-session"
        if request.path == "/v1/credentials":
            assert request.headers["Authorization"] == token
        else:
            assert request.headers["X-aws-ec2-metadata-token"] == "s3cret-session"
            if request.path == ROLES:
                return 200, "reader\n"
            assert request.path == ROLES + "reader"
        return 200, {name.removeprefix("Session"): value for name, value in self.issue().items()}

    def write(self, name, sections):
        lines = []
        for title, settings in sections.items():
            lines += [f"[{title}]", *(f"{k.lower()} = {v}" for k, v in settings.items())]
        (self.folder / name).write_text("\n".join(lines))


@pytest.fixture(scope="module")
def sts(s3):
    keys = s3.env["AWS_ACCESS_KEY_ID"], s3.env["AWS_SECRET_ACCESS_KEY"]
    session = boto3.Session(*keys, region_name="us-east-1")
    return session.client("sts", endpoint_url=s3.endpoint, config=Config(proxies={}))


@pytest.fixture
def aws(s3, sts, tmp_path):
    with Aws(s3, sts, tmp_path) as service:
        yield service


@pytest.fixture
def address(s3, model):
    return s3.upload(model)


def allow(action, resource, **more):
    return {"Effect": "Allow", "Action": action, "Resource": f"arn:aws:s3:::{resource}", **more}


def test_a_session_that_may_get_but_not_list(aws, address, model):
    env = aws.env | aws.session(allow("s3:GetObject", "private/*"))
    assert_shards(load(f"{address}/model.safetensors.index.json", env=env).report(), model)
    refused_in_secrecy(load(address, env=env), aws.issued[0].values(), "no permission", "list")


def test_a_session_confined_to_the_folder(aws, address, model):
    prefix = address.removeprefix("s3://private/") + "/*"
    listing = allow("s3:ListBucket", "private", Condition={"StringLike": {"s3:prefix": prefix}})
    env = aws.env | aws.session(allow("s3:GetObject", f"private/{prefix}"), listing)
    assert_shards(load(address, env=env).report(), model)


@pytest.mark.parametrize("source", ["web_identity", "container", "instance"])
def test_each_service(aws, address, model, source):
    assert_shards(load(address, env=aws.env | getattr(aws, source)).report(), model)
    assert len(aws.issued) == 1


def test_the_order_of_sources(aws, address):
    def first_call(env):
        aws.requests.clear()
        plan(address, env=aws.env | aws.instance | aws.container | env).succeeded()
        return aws.requests[0].path if aws.requests else None

    assert first_call({}) == "/v1/credentials"
    aws.write("credentials", {"default": aws.root_keys})
    assert first_call({}) is None
    assert first_call(aws.web_identity) == "/"
    assert first_call(aws.web_identity | aws.root_keys) is None


def test_a_named_profile_takes_the_credentials_file_first(aws, address):
    wrong = {"aws_access_key_id": "wrong", "aws_secret_access_key": "wrong"}
    aws.write("config", {"profile dev": wrong})
    aws.write("credentials", {"default": wrong, "dev": aws.session()})
    plan(address, env=aws.env | {"AWS_PROFILE": "dev"}).succeeded()
    plan(address, env=aws.env).refused("does not accept", "profile 'default'")


def test_a_role_from_a_source_profile(s3, aws, address):
    role = {"role_arn": ROLE, "source_profile": "base", "external_id": "x", "duration_seconds": 900}
    aws.write("config", {"default": role})
    aws.write("credentials", {"base": aws.root_keys})
    aws.answer = lambda request: request.forward(s3.port)
    plan(address, env=aws.env | {"AWS_ENDPOINT_URL": aws.url}).succeeded()
    assumed, *reads = aws.requests
    assert assumed.form.items() >= {"ExternalId": "x", "DurationSeconds": "900"}.items()
    assert {"x-amz-security-token" in request.headers for request in reads} == {True}


def test_a_profile_with_a_web_identity(aws, address):
    aws.write("config", {"default": {"role_arn": ROLE, "web_identity_token_file": aws.token_file}})
    plan(address, env=aws.env | {"AWS_ENDPOINT_URL_STS": aws.url}).succeeded()


def test_a_credential_process(aws, address):
    output = aws.folder / "a b.json"
    output.write_text(json.dumps({"Version": 1, **aws.issue()}))
    aws.write("config", {"default": {"credential_process": shlex.join(["cat", str(output)])}})
    plan(address, env=aws.env).succeeded()


class Sso(Service):
    """The portal and the token service of IAM Identity Center, and a home that has signed in."""

    def __init__(self, aws, session):
        super().__init__(self.serve)
        self.aws = aws
        start = {"sso_start_url": "https://work/start", "sso_region": "eu-west-1"}
        role = {"sso_account_id": "123", "sso_role_name": "a reader"}
        profile = {"sso_session": "work"} if session else start
        aws.write("config", {"default": role | profile, "sso-session work": start})
        name = hashlib.sha1(b"work" if session else b"https://work/start").hexdigest()
        self.file = aws.folder / f".aws/sso/cache/{name}.json"
        self.file.parent.mkdir(parents=True)
        self.env = aws.env | {f"AWS_ENDPOINT_URL_{s}": self.url for s in ("SSO", "SSO_OIDC")}
        self.env["HOME"] = str(aws.folder)

    def sign_in(self, token, year, **more):
        fields = {"accessToken": token, "expiresAt": f"{year}-01-01T00:00:00Z"}
        self.file.write_text(json.dumps(fields | more))

    def serve(self, request):
        if request.path == "/token":
            if json.loads(request.body)["refreshToken"] != "s3cret-r":
                return 400, {"error": "invalid_grant"}
            return 200, {"accessToken": "s3cret", "expiresIn": 3600, "refreshToken": "s3cret-r2"}
        if request.headers["x-amz-sso_bearer_token"] != "s3cret":
            return 401, {"message": str(request.headers)}
        keys = {name[0].lower() + name[1:]: value for name, value in self.aws.issue().items()}
        return 200, {"roleCredentials": keys | {"expiration": int(time.time() + 3600) * 1000}}

    def calls(self):
        """Those since it was last asked."""
        requests, self.requests[:] = self.requests[:], []
        return [(r.method, r.path, r.query, json.loads(r.body or "{}")) for r in requests]


RENEWABLE = {"clientId": "c", "clientSecret": "s3cret-c", "refreshToken": "s3cret-r"}
RENEWABLE["registrationExpiresAt"] = "2100-01-01T00:00:00Z"


@pytest.mark.parametrize("state", ["legacy", "fresh", "renewable"])
def test_sso_asks_what_botocore_asks(aws, address, state):
    def calls_of(action):
        sso.sign_in(*(("old", 2000) if state == "renewable" else ("s3cret", 2100)), **RENEWABLE)
        action().succeeded()
        return sso.calls()

    code = "import boto3; boto3.Session().get_credentials().get_frozen_credentials()"
    with Sso(aws, session=state != "legacy") as sso:
        theirs = calls_of(lambda: run([sys.executable, "-c", code], sso.env))
        assert calls_of(lambda: plan(address, env=sso.env)) == theirs
        assert len(theirs) == 1 + (state == "renewable")
        run([sys.executable, "-c", code], sso.env).succeeded()
        assert sso.calls() == theirs[-1:]
        if state == "renewable":
            assert json.loads(sso.file.read_text())["refreshToken"] == "s3cret-r2"
            assert sso.file.stat().st_mode & 0o777 == 0o600


def test_sso_that_needs_a_new_sign_in(aws, address):
    with Sso(aws, session=True) as sso:
        plan(address, env=sso.env).refused("no token", "aws sso login")
        for token, year, more in [
            ("s3cret", 2000, {}),
            ("s3cret-revoked", 2100, {}),
            ("s3cret", 2000, RENEWABLE | {"refreshToken": "s3cret-revoked"}),
        ]:
            sso.sign_in(token, year, **more)
            refused_in_secrecy(plan(address, env=sso.env), ["s3cret"], "aws sso login")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sso_session": "work"}, "[sso-session work]"),
        ({"sso_start_url": "https://work"}, "sso_region"),
        ({"login_session": "work"}, "export-credentials"),
        ({"role_arn": ROLE, "source_profile": "default", "mfa_serial": "x"}, "mfa_serial"),
        ({"role_arn": ROLE, "source_profile": "default"}, "loops"),
        ({"role_arn": ROLE, "source_profile": "absent"}, "'absent'"),
        ({"role_arn": ROLE, "credential_source": "Environment"}, "that has credentials"),
        ({"role_arn": ROLE, "web_identity_token_file": "/nonexistent"}, "token file /nonexistent"),
        ({"credential_process": "echo s3cret; echo s3cret >&2; exit 3"}, "status 3"),
        ({"credential_process": "echo s3cret"}, "JSON"),
        ({"aws_secret_access_key": "s3cret"}, "incomplete"),
    ],
)
def test_a_bad_profile_is_refused_even_for_public_data(aws, settings, cause):
    aws.write("config", {"default": settings})
    refused_in_secrecy(plan("s3://public/model", env=aws.env), ["s3cret"], cause)


@pytest.mark.parametrize("source", ["web_identity", "container"])
def test_an_issuers_refusal_is_not_echoed(aws, source):
    aws.answer = lambda request: (
        403,
        f"<R><Error><Code>AccessDenied</Code><M>{request.headers}</M></Error></R>{request.body}",
    )
    result = plan("s3://public/model", env=aws.env | getattr(aws, source))
    refused_in_secrecy(result, ["s3cret"], source.replace("_", " "), "HTTP 403")


def test_instance_metadata_can_be_off_or_have_no_role(aws, address):
    env = aws.env | aws.instance
    plan(address, env=env | {"AWS_EC2_METADATA_DISABLED": "true"}).refused("no credentials")
    assert not aws.requests
    aws.answer = lambda request: (404, "") if request.path == ROLES else aws.serve(request)
    plan(address, env=env).refused("no credentials", "has no role")
    aws.answer = lambda request: (403, "")
    plan(address, env=env).refused("no credentials", "no IMDSv2 token")


def sts_error(code):
    return 400, f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>"


@pytest.mark.parametrize(
    ("source", "answer"),
    [
        ("web_identity", sts_error("Throttling")),
        ("web_identity", sts_error("IDPCommunicationError")),
        ("container", (400, {"code": "ThrottlingException"})),
        ("instance", (503, "")),
    ],
)
def test_an_issuers_transient_fault_is_retried(aws, address, source, answer):
    failing_at_first(aws, 3, answer)
    plan(address, env=aws.env | getattr(aws, source)).succeeded()
    assert len(aws.issued) == 1


def test_a_bad_web_identity_is_not_retried(aws, address):
    aws.answer = lambda request: sts_error("InvalidIdentityToken")
    plan(address, env=aws.env | aws.web_identity).refused("InvalidIdentityToken")
    assert len(aws.requests) <= 2  # The address is tried as an object and as a folder.


@pytest.mark.slow
def test_an_issuer_that_stays_away_is_a_failure_and_no_refusal(aws, address):
    """The cases run side by side, since each spends its time waiting."""
    aws.answer = lambda request: sts_error("Throttling")
    role = {"role_arn": ROLE, "credential_source": "Ec2InstanceMetadata"}
    aws.write("config", {"profile role": role})
    with dead_host() as host, ThreadPoolExecutor(4) as pool:
        silent = aws.instance | {"AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{host}"}
        cases = [
            (aws.web_identity, ["web identity", "Throttling", "gave up"]),
            (aws.container, ["container endpoint", "Throttling"]),
            (silent, ["not public", "hop limit"]),
            (silent | {"AWS_PROFILE": "role"}, ["instance's role", "hop limit"]),
        ]
        results = pool.map(lambda case: plan(address, env=aws.env | case[0]), cases)
        for result, (_, mentions) in zip(results, cases, strict=True):
            result.failed(*mentions)


@pytest.mark.parametrize("state", ["no role", "off", "busy", "silent"])
def test_public_data_needs_no_keys_from_the_instance(s3, aws, model, state):
    def unlistable(request):
        return (403, "") if "list-type" in request.query else request.forward(s3.port)

    status = {"no role": 404, "off": 403}.get(state, 503)
    aws.answer = lambda r: (status, "") if r.path == ROLES or state == "off" else aws.serve(r)
    address, env = s3.upload(model, public=True), aws.env | aws.instance
    with dead_host() as host, Service(unlistable) as front:
        if state == "silent":
            env["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = f"http://{host}"
        assert_shards(load(address, env=env).report(), model)
        env["AWS_ENDPOINT_URL_S3"] = front.url
        plan(f"{address}/model.safetensors.index.json", env=env).succeeded()


def test_keys_that_expire_in_mid_load_are_renewed_once_with_the_new_token(s3, aws, large_file):
    rotated = aws.folder / "rotated"
    rotated.write_text("s3cret+2")

    def expire_the_first(request):
        first = request.headers["x-amz-security-token"] == aws.issued[0]["SessionToken"]
        if request.start < 16 * MIB or not first:
            return request.forward(s3.port)
        with contextlib.suppress(FileNotFoundError):
            rotated.replace(aws.token_file)
        return 400, "<Error><Code>ExpiredToken</Code></Error>"

    with Service(expire_the_first) as front:
        env = aws.env | aws.web_identity | {"AWS_ENDPOINT_URL_S3": front.url}
        assert_shards(load(s3.upload(large_file), env=env).report(), large_file)
    assert [r.form["WebIdentityToken"] for r in aws.requests] == ["s3cret+1", "s3cret+2"]


def test_a_standing_worker_picks_up_a_rotated_file(aws, cluster, address):
    aws.write("credentials", {"default": aws.root_keys | {"AWS_SECRET_ACCESS_KEY": "s3cret"}})
    worker = cluster.add_worker("node", allow=["s3://private"], env=aws.env)
    refused_in_secrecy(cluster.cli("plan", address, "--hosts", 1), ["s3cret"], "does not accept")
    aws.write("credentials", {"default": aws.root_keys})
    cluster.cli("plan", address, "--hosts", 1).succeeded()
    assert "s3cret" not in worker.log() + cluster.coordinator.log()
