"""compare.py SOURCES FILE...

Reads each recorded request into an input of botocore's model, has botocore validate, serialize and
sign that input, and compares the result with the request. A parameter that the model lacks is lost
on the way, and so shows as a difference. Each action that is named in the Rust files under SOURCES
must be among the requests.
"""

import copy
import json
import os
import re
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl, unquote

import botocore.session
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.serialize import create_serializer
from botocore.utils import parse_timestamp
from botocore.validate import ParamValidator

SERVICES = ["ec2", "eks", "iam", "pricing", "sqs", "ssm"]
AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(\w+)/\d+/([\w-]+)/(\w+)/aws4_request, "
    r"SignedHeaders=([\w;-]+), Signature=(\w+)"
)
model_of = cache(botocore.session.get_session().get_service_model)


def from_form(form, shape, name, serializer, index):
    """The value that the fields at and below `name` hold, or None if there is none."""
    if name and not any(key == name or key.startswith(f"{name}.") for key in form):
        return None
    if shape.type_name == "structure":
        fields = {}
        for field, member in shape.members.items():
            own = serializer._get_serialized_name(member, field)
            fields[field] = from_form(form, member, f"{name}.{own}".lstrip("."), serializer, index)
        return {field: value for field, value in fields.items() if value is not None}
    if shape.type_name == "list":
        items = []
        while True:
            own = f"{name}.{index}{len(items) + 1}"
            if (item := from_form(form, shape.member, own, serializer, index)) is None:
                return items
            items.append(item)
    read = {
        "boolean": lambda text: text == "true",
        "integer": int,
        "long": int,
        "double": json.loads,
        "timestamp": parse_timestamp,
    }
    return read.get(shape.type_name, str)(form[name]) if name in form else None


def unknown_words(value, shape):
    """botocore's validator does not check enumerations."""
    if shape.type_name == "structure":
        return [word for key in value for word in unknown_words(value[key], shape.members[key])]
    if shape.type_name == "list":
        return [word for item in value for word in unknown_words(item, shape.member)]
    return [value] if getattr(shape, "enum", None) and value not in shape.enum else []


def read(request, model, serializer):
    """The request's operation, its body as a dictionary, and the input that it stands for."""
    if model.resolved_protocol == "json":
        operation = model.operation_model(request["headers"]["x-amz-target"].split(".")[1])
        return operation, json.loads(request["body"]), json.loads(request["body"])
    if model.resolved_protocol == "rest-json":
        name = unquote(request["path"].rsplit("/")[-1])
        return model.operation_model("DescribeCluster"), {}, {"name": name}
    pairs = parse_qsl(request["body"], keep_blank_values=True)
    form = dict(pairs)
    if len(form) < len(pairs):
        raise ValueError("a field is sent twice")
    operation = model.operation_model(form["Action"])
    index = "" if model.resolved_protocol == "ec2" else "member."
    return operation, form, from_form(form, operation.input_shape, "", serializer, index)


def signature(request, key, region, service, signed):
    headers = {name: request["headers"][name] for name in signed.split(";")}
    url = f"http://{headers['host']}{request['path']}"
    own = AWSRequest(request["method"], url, headers, request["body"].encode())
    own.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials(key, os.environ["AWS_SECRET_ACCESS_KEY"]), service, region)
    return signer.signature(signer.string_to_sign(own, signer.canonical_request(own)), own)


def compare(request):
    """The request's action, and how it differs from botocore's."""
    *scope, stated = AUTHORIZATION.fullmatch(request["headers"]["authorization"]).groups()
    model = model_of(scope[2])
    serializer = create_serializer(model.resolved_protocol, include_validation=False)
    operation, body, given = read(request, model, serializer)
    report = ParamValidator().validate(given, operation.input_shape)
    if report.has_errors():
        return operation.name, [report.generate_report()]
    theirs = serializer.serialize_to_request(given, operation)
    if isinstance(theirs["body"], dict):
        their_body = {key: str(value) for key, value in theirs["body"].items()}
    else:
        their_body = json.loads(theirs["body"] or "{}")
    pairs = [
        ("the method", request["method"], theirs["method"]),
        ("the path", request["path"], theirs["url_path"]),
        ("the signature", stated, signature(request, *scope)),
        *((key, body.get(key), their_body.get(key)) for key in sorted({*body, *their_body})),
    ]
    # The header x-amzn-query-mode only chooses between two sets of error codes.
    for name in {"Content-Type", "X-Amz-Target"} & {*theirs["headers"]}:
        pairs.append((name, request["headers"].get(name.lower()), theirs["headers"][name]))
    found = [f"{name} is {own!r}, not {other!r}" for name, own, other in pairs if own != other]
    words = unknown_words(given, operation.input_shape)
    return operation.name, found + [f"the model has no value {word!r}" for word in words]


def notices_mistakes(requests):
    """Whether the comparison rejects a fleet request that has been spoilt in each of these ways."""
    fleet = next(it for it in requests if "Action=CreateFleet" in it["body"])
    for right, wrong, problem in [
        ("TagSpecification.1", "TagSpecifications.1", "TagSpecifications.1"),
        ("Type=instant", "Type=Instant", "no value"),
        ("TotalTargetCapacity", "Total", "Missing required"),
        ("Action=", "DryRun=false&Action=", "the signature"),
    ]:
        spoilt = copy.deepcopy(fleet)
        spoilt["body"] = fleet["body"].replace(right, wrong)
        if not any(problem in it for it in compare(spoilt)[1]):
            return False
    return True


def main(sources, *files):
    requests = [json.loads(line) for file in files for line in Path(file).read_text().splitlines()]
    counts, problems = Counter(), set()
    for request in requests:
        action, found = compare(request)
        counts[action] += 1
        problems.update(f"{action}: {it}" for it in found)
    paths = [it.relative_to(sources) for it in Path(sources).rglob("*.rs")]
    code = [Path(sources, it).read_text() for it in paths if "tests" not in str(it)]
    named = {word for text in code for word in re.findall(r'"(\w+)"', text.split("mod tests {")[0])}
    actions = named & {name for it in SERVICES for name in model_of(it).operation_names}
    problems.update(f"{it}: no scenario sends it" for it in actions - {*counts})
    if not notices_mistakes(requests):
        problems.add("the comparison accepts a request that is wrong")
    print(f"compared {len(requests)} requests of {len(counts)} kinds: {', '.join(sorted(counts))}")
    sys.exit("\n".join(sorted(problems)) or None)


main(*sys.argv[1:])
