"""Application default credentials, against stand-ins that check what they are sent."""

import base64
import email.utils
import json
import time

import pytest

from tests.support import checkpoints
from tests.support.checkpoints import MIB
from tests.support.command import load, plan, run
from tests.support.gcs import Gcs
from tests.support.loopback_service import Service, dead_host, failing_at_first, refused_in_secrecy
from tests.support.oracle import assert_shards
from tests.support.waiting import eventually

SCOPES = "https://www.googleapis.com/auth/"
SECRETS = ["s3cret", "ya29.", "PRIVATE KEY", "eyJ"]
USER = {"client_id": "id", "client_secret": "s3cret&1", "refresh_token": "1//s3cret+2"}


def decoded(part):
    assert not set(part) & set("+/=")
    return base64.urlsafe_b64decode(part + "==")


@pytest.fixture(scope="module")
def key(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "key.pem"
    run(["openssl", "genrsa", "-out", path, "2048"]).succeeded()
    return path


class Google(Service):
    """Issues the tokens that `gcs` accepts."""

    def __init__(self, gcs, folder, key):
        super().__init__(lambda request: getattr(self, request.path.split("/")[1])(request))
        self.gcs, self.folder, self.key = gcs, folder, key
        self.seconds, self.subject = 3600, "s3cret-subject"

    def issue(self):
        token = f"ya29.{len(self.requests)}"
        self.gcs.tokens.add(token)
        return {"access_token": token, "expires_in": self.seconds, "token_type": "Bearer"}

    def jwt(self, request):
        assert request.form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
        header, claims, signature = request.form["assertion"].split(".")
        (self.folder / "signed").write_text(f"{header}.{claims}")
        (self.folder / "signature").write_bytes(decoded(signature))
        check = ["-prverify", self.key, "-signature", self.folder / "signature"]
        run(["openssl", "dgst", "-sha256", *check, self.folder / "signed"]).succeeded()
        assert json.loads(decoded(header)) == {"alg": "RS256", "typ": "JWT", "kid": "k1"}
        claims = json.loads(decoded(claims))
        assert claims.pop("iat") <= time.time() < claims.pop("exp") <= time.time() + 3600
        scope = SCOPES + "devstorage.read_only"
        assert claims == {"iss": 'a"b@p.invalid', "aud": f"{self.url}/jwt", "scope": scope}
        return 200, self.issue()

    def refresh(self, request):
        assert request.form == USER | {"grant_type": "refresh_token"}
        return 200, self.issue()

    def exchange(self, request):
        assert request.form == {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "audience": "//pool",
            "scope": SCOPES + "cloud-platform",
            "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "subject_token": self.subject,
        }
        return 200, self.issue()

    def impersonate(self, request):
        self.gcs.tokens.remove(request.headers["Authorization"].removeprefix("Bearer "))
        assert json.loads(request.body)["scope"] == [SCOPES + "devstorage.read_only"]
        token = self.issue()["access_token"]
        return 200, {"accessToken": token, "expireTime": "2099-01-01T00:00:00Z"}

    def computeMetadata(self, request):  # noqa: N802
        assert request.path == "/computeMetadata/v1/instance/service-accounts/default/token"
        assert request.headers["Metadata-Flavor"] == "Google"
        return 200, self.issue()

    def file(self, kind):
        """The contents of a credentials file."""
        subject = self.folder / "subject"
        subject.write_text(self.subject + "\n")
        user = {"type": "authorized_user", "token_uri": f"{self.url}/refresh", **USER}
        impersonation = {"service_account_impersonation_url": f"{self.url}/impersonate"}
        external = {
            "type": "external_account",
            "audience": "//pool",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{self.url}/exchange",
            "credential_source": {"file": str(subject)},
        }
        return {
            "key": {
                "type": "service_account",
                "client_email": 'a"b@p.invalid',
                "private_key": self.key.read_text(),
                "private_key_id": "k1",
                "token_uri": f"{self.url}/jwt",
            },
            "user": user,
            "external": external,
            "external as another": external | impersonation,
            "user as another": impersonation
            | {"type": "impersonated_service_account", "source_credentials": user},
        }[kind]

    def env(self, kind, **changes):
        path = self.folder / "application_default_credentials.json"
        path.write_text(json.dumps(self.file(kind) | changes))
        return self.gcs.env | {"GOOGLE_APPLICATION_CREDENTIALS": str(path)}

    def metadata_env(self):
        return self.gcs.env | {"GCE_METADATA_HOST": self.host, "NO_GCE_CHECK": ""}

    def calls(self):
        return [request.path.split("/")[1] for request in self.requests]


@pytest.fixture
def google(tmp_path, key):
    with Gcs() as gcs, Google(gcs, tmp_path, key) as service:
        yield service


@pytest.fixture
def address(google, model):
    return google.gcs.upload(model, public=False)


@pytest.mark.parametrize(
    ("kind", "calls"),
    [
        ("key", ["jwt"]),
        ("user", ["refresh"]),
        ("external", ["exchange"]),
        ("external as another", ["exchange", "impersonate"]),
        ("user as another", ["refresh", "impersonate"]),
    ],
)
def test_each_kind_of_file(google, address, model, kind, calls):
    assert_shards(load(address, env=google.env(kind)).report(), model)
    assert google.calls() == calls


def test_a_subject_token_in_json(google, address, tmp_path):
    (tmp_path / "subject.json").write_text(json.dumps({"id": google.subject}))
    form = {"type": "json", "subject_token_field_name": "id"}
    source = {"file": str(tmp_path / "subject.json"), "format": form}
    plan(address, env=google.env("external", credential_source=source)).succeeded()


def test_the_variable_comes_before_gclouds_file_and_that_before_the_machine(google, address):
    env = google.metadata_env()
    plan(address, env=env).succeeded()
    google.env("user")
    env["CLOUDSDK_CONFIG"] = str(google.folder)
    plan(address, env=env).succeeded()
    (google.folder / "key.json").write_text(json.dumps(google.file("key")))
    env["GOOGLE_APPLICATION_CREDENTIALS"] = str(google.folder / "key.json")
    plan(address, env=env).succeeded()
    assert google.calls() == ["computeMetadata", "refresh", "jwt"]


def test_an_emulator_gets_no_credentials_that_were_not_named(google, address, tmp_path):
    folder = tmp_path / ".config/gcloud"
    folder.mkdir(parents=True)
    (folder / "application_default_credentials.json").write_text(json.dumps(google.file("user")))
    env = {"HOME": str(tmp_path), "CLOUDSDK_CONFIG": ""}
    plan(address, env=env | google.gcs.env).refused("no credentials")
    plan(address, env=env | {"CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE": google.gcs.url}).succeeded()


def test_the_metadata_server_can_be_off_or_have_no_account(google, address):
    plan(address, env=google.metadata_env() | {"NO_GCE_CHECK": "true"}).refused("no credentials")
    assert not google.requests
    google.answer = lambda request: (404, "")
    plan(address, env=google.metadata_env()).refused("no credentials", "no service account")


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        ("key", {"error": "internal_failure"}),
        ("user", {"error": "invalid_request", "error_description": "server_error"}),
        ("external", {"error": "temporarily_unavailable"}),
    ],
)
def test_an_issuers_transient_fault_is_retried(google, address, kind, error):
    failing_at_first(google, 2, (400, error))
    plan(address, env=google.env(kind)).succeeded()
    assert len(google.requests) == 3


@pytest.mark.slow
def test_a_metadata_server_that_starts_late_is_waited_for(google, address):
    failing_at_first(google, 10, (503, ""))
    plan(address, env=google.metadata_env()).succeeded()
    assert len(google.requests) == 11


@pytest.mark.slow
def test_a_silent_metadata_server_fails_only_private_data(google, address, model):
    with dead_host() as host:
        env = google.metadata_env() | {"GCE_METADATA_HOST": host}
        assert_shards(load(google.gcs.upload(model), env=env).report(), model)
        plan(address, env=env).failed("not public", "metadata server")


@pytest.mark.parametrize("override", ["", "other"])
def test_the_quota_project_goes_with_every_request(google, address, override):
    env = google.env("user", quota_project_id="own") | {"GOOGLE_CLOUD_QUOTA_PROJECT": override}
    load(address, env=env).succeeded()
    assert {r.headers["x-goog-user-project"] for r in google.gcs.requests} == {override or "own"}


def test_a_token_revoked_in_mid_load_is_renewed_once(google, large_file):
    def revoke(request):
        if request.start > 16 * MIB:
            google.gcs.tokens.discard("ya29.1")

    google.gcs.before_read = revoke
    address = google.gcs.upload(large_file, public=False)
    assert_shards(load(address, env=google.env("user")).report(), large_file)
    assert google.calls() == ["refresh"] * 2


@pytest.mark.slow
def test_a_standing_worker_renews_unprompted(google, cluster, model):
    google.seconds = 0
    address = google.gcs.upload(checkpoints.files_of(model)[0], public=False)
    cluster.add_worker("node", allow=["gs://private"], env=google.metadata_env())

    def tokens_after_a_plan():
        cluster.cli("plan", address, "--hosts", 1).succeeded()
        return {request.headers["Authorization"] for request in google.gcs.requests}

    eventually(tokens_after_a_plan, lambda tokens: len(tokens) > 1)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("key", {"private_key": "s3cret"}, "not an RSA key"),
        ("key", {"client_email": None}, "lacks the field client_email"),
        ("key", {"universe_domain": "other.invalid"}, "universe_domain"),
        ("user", {"type": "gdch_service_account"}, "not supported"),
        ("external", {"credential_source": {"executable": {}}}, "only a file"),
        ("external", {"credential_source": {"file": "/nonexistent"}}, "token file /nonexistent"),
    ],
)
def test_a_bad_file_is_refused_even_for_public_data(google, model, kind, changes, cause):
    result = plan(google.gcs.upload(model), env=google.env(kind, **changes))
    refused_in_secrecy(result, SECRETS, "application_default_credentials.json", cause)


def test_a_key_in_place_of_its_path_is_not_shown(google, address):
    env = google.gcs.env | {"GOOGLE_APPLICATION_CREDENTIALS": json.dumps(google.file("user"))}
    refused_in_secrecy(plan(address, env=env), SECRETS, "not its contents")


@pytest.mark.parametrize(("kind", "skew", "cure"), [("user", 0, "gcloud"), ("key", 900, "clock")])
def test_an_issuers_refusal_gives_only_its_code(google, address, kind, skew, cure):
    date = {"Date": email.utils.formatdate(time.time() + skew, usegmt=True)}
    google.answer = lambda request: (
        400,
        {"error": "invalid_grant", "error_description": request.body.decode()},
        date,
    )
    refused_in_secrecy(plan(address, env=google.env(kind)), SECRETS, "invalid_grant", cure)


def test_a_wrong_token_and_a_powerless_one_are_told_apart(google, address):
    google.answer = lambda request: (200, {"access_token": "ya29.x", "expires_in": 3600})
    env = google.env("user")
    refused_in_secrecy(plan(address, env=env), SECRETS, "does not accept", "authorized_user")
    google.gcs.powerless_tokens.add("ya29.x")
    refused_in_secrecy(plan(address, env=env), SECRETS, "no permission", "authorized_user")
