"""Pushing to and pulling from the Hugging Face Hub. The token is the Hub client's own, and is never handled here."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, HfApi, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from huggingface_hub.utils import validate_repo_id

from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.files import check_free, read_json, replacing, write_bytes, write_json
from timm_foldnet.models import storage
from timm_foldnet.models.weights import CONFIG, FORMAT_VERSION, PUBLISHED, RECORD, WEIGHTS
from timm_foldnet.private import hf_split
from timm_foldnet.run_folder.folder import RUN
from timm_foldnet.zoo import cards, records

CARD = "README.md"
WRITING = {"repo.write", "repo.contribute.write"}  # permissions of a fine-grained token


@contextmanager
def _hub_errors(action: str) -> Iterator[None]:
    try:
        yield
    except FoldNetError:
        raise
    except HfHubHTTPError as error:
        status = error.response.status_code
        advice = "Check the name, and run hf auth login with a token that has access" if status < 500 else "Try again"
        raise FoldNetError(f"the Hub refused to {action} (HTTP {status}). {advice}") from error
    except Exception as error:  # the Hub's clients raise many unrelated types
        raise FoldNetError(f"could not {action}: {brief(error)}. Check the network and try again") from error


def check_name(repo: str) -> None:
    try:
        validate_repo_id(repo)
        if "/" not in repo:
            raise HFValidationError("it has no owner")
    except HFValidationError as error:
        raise FoldNetError(
            f"{repo!r} is no repo name. Write OWNER/REPO with letters, digits, '-', '_' and '.'"
        ) from error


def check_access(repo: str) -> None:
    """Refuse a login that could not push to `repo`. Nothing is created."""
    check_name(repo)
    with _hub_errors("check your login"):
        user = HfApi().whoami()
    token = (user.get("auth") or {}).get("accessToken") or {}
    owner = repo.partition("/")[0].lower()
    cause = None
    if token.get("role") == "read":
        cause = "it is read-only"
    elif token.get("role") == "write":
        namespaces = [account["name"].lower() for account in (user, *user.get("orgs", ()))]
        cause = None if owner in namespaces else f"its user {user['name']} is no member of {owner}"
    elif "fineGrained" in token:
        scopes = [scope for scope in token["fineGrained"].get("scoped", ()) if WRITING & set(scope["permissions"])]
        names = {scope["entity"].get("name", owner).lower() for scope in scopes}  # the Hub may leave a name out
        cause = None if names & {owner, repo.lower()} else "it has no permission to write there"
    if cause:
        raise FoldNetError(f"your token cannot push to {repo}: {cause}. Run hf auth login with a token that can")


def _stage(folder: Path, repo: str, staged: Path) -> None:
    """The repo's files. Nothing else of a run folder goes up: its checkpoint and run.json stay private."""
    if (folder / RECORD).is_file():
        record = read_json(folder / RECORD, FORMAT_VERSION)
        records.check_hashes(folder, record)
    elif (folder / RUN).is_file():
        records.training_stage(folder)  # an unfinished run may have no model yet
        record = records.describe_run(folder, storage.create(str(folder), True), repo.partition("/")[2])
    else:
        raise FoldNetError(f"{folder} is neither a run folder nor a checkpoint of the zoo. Give one of those")
    for name in (WEIGHTS, CONFIG):
        shutil.copyfile(folder / name, staged / name)
    write_json(staged / RECORD, record | {"sha256": records.hashes(staged)})
    write_bytes(staged / CARD, cards.repo_card(record, repo).encode())


def push(folder: Path, repo: str, private: bool = False, dry_run: bool = False) -> str:
    """Publish a checkpoint or a finished run in one commit. With nothing changed, no commit is made."""
    check_name(repo)
    with TemporaryDirectory() as scratch:
        _stage(folder, repo, Path(scratch))
        files = sorted(Path(scratch).iterdir())
        if dry_run:
            listing = ", ".join(f"{file.name} ({file.stat().st_size:,} bytes)" for file in files)
            card = Path(scratch, CARD).read_text(encoding="utf-8")
            return f"Would push to {repo} ({'private' if private else 'public'} if new): {listing}\n\n{card}"
        with _hub_errors(f"push to {repo}"):
            api = HfApi()
            api.create_repo(repo, private=private or None, exist_ok=True)
            if private and not api.model_info(repo).private:
                raise FoldNetError(f"{repo} exists and is public. Make it private on the Hub, or choose another name")
            additions = [CommitOperationAdd(file.name, file) for file in files]
            revision = api.create_commit(repo, additions, commit_message="Upload with timm-foldnet").oid
    write_json(folder / PUBLISHED, {"format_version": FORMAT_VERSION, "repo": repo, "revision": revision})
    return f"Pushed {constants.ENDPOINT}/{repo} at revision {revision}"


def pull(name: str, output: Path | None = None) -> Path:
    """Fetch a timm model into the Hub's cache, check that it loads, and return its folder or a copy in `output`."""
    repo, revision = hf_split(name.removeprefix("hf-hub:"))
    check_name(repo)
    if output:
        check_free(output)
    with _hub_errors(f"fetch {repo}"):
        folder = Path(hf_hub_download(repo, CONFIG, revision=revision)).parent
        hf_hub_download(repo, WEIGHTS, revision=folder.name)  # the folder is named for its commit
        for optional in (RECORD, CARD):
            try:
                hf_hub_download(repo, optional, revision=folder.name)
            except RemoteEntryNotFoundError:
                continue
            except LocalEntryNotFoundError:  # an outage, unless the cache remembers that the repo has no such file
                if optional == RECORD and try_to_load_from_cache(repo, optional, revision=folder.name) is None:
                    raise
    if (folder / RECORD).is_file():
        records.check_hashes(folder, read_json(folder / RECORD, FORMAT_VERSION))
    storage.create(str(folder), True)
    if output is None:
        return folder
    output.mkdir(parents=True, exist_ok=True)
    for file in (folder / file_name for file_name in (WEIGHTS, RECORD, CARD, CONFIG)):
        if file.is_file():
            with replacing(output / file.name) as partial:
                shutil.copyfile(file, partial)
    return output
