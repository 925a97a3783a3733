"""record.py PORT FILE [UPSTREAM_PORT]

Appends each request to FILE as a line of JSON, and passes it on to UPSTREAM_PORT. Without that port
it starts moto, and fills it with what an EKS cluster has. Everything is on loopback.
"""

import json
import logging
import os
import sys
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOST = "127.0.0.1"
NAME = "sandbox"


def start_moto():
    import boto3
    from moto.moto_server.threaded_moto_server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = ThreadedMotoServer(HOST, 0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    ec2, iam, eks, sqs = (
        boto3.client(service, os.environ["AWS_REGION"], endpoint_url=f"http://{HOST}:{port}")
        for service in ["ec2", "iam", "eks", "sqs"]
    )
    subnets = [it["SubnetId"] for it in ec2.describe_subnets()["Subnets"]][:2]
    group = ec2.create_security_group(GroupName=NAME, Description=NAME)["GroupId"]
    # moto has no parameters for EKS's images, so a class must select one by its tag.
    images = ec2.describe_images(Filters=[{"Name": "architecture", "Values": ["x86_64"]}])
    image = images["Images"][0]["ImageId"]
    tag = {"Key": "karpenter.sh/discovery", "Value": NAME}
    ec2.create_tags(Resources=[*subnets, group, image], Tags=[tag])
    role = iam.create_role(RoleName=f"KarpenterNodeRole-{NAME}", AssumeRolePolicyDocument="{}")
    eks.create_cluster(
        name=NAME,
        version="1.34",
        roleArn=role["Role"]["Arn"],
        resourcesVpcConfig={"subnetIds": subnets},
        kubernetesNetworkConfig={"serviceIpv4Cidr": "10.100.0.0/16", "ipFamily": "ipv4"},
    )
    sqs.create_queue(QueueName=NAME)
    return port


class Recorder(BaseHTTPRequestHandler):
    writing = threading.Lock()

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = dict(method=self.command, path=self.path, headers=headers, body=body.decode())
        with self.writing, open(sys.argv[2], "a") as file:
            print(json.dumps(request), file=file)
        connection = HTTPConnection(HOST, upstream)
        connection.request(self.command, self.path, body or None, headers)
        reply = connection.getresponse()
        text = reply.read()
        self.send_response(reply.status)
        for name in ["Content-Type", "X-Amzn-ErrorType", "X-Amzn-Query-Error"]:
            if name in reply.headers:
                self.send_header(name, reply.headers[name])
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST = relay

    def log_request(self, *_):
        pass


upstream = int(sys.argv[3]) if len(sys.argv) > 3 else start_moto()
recorder = ThreadingHTTPServer((HOST, int(sys.argv[1])), Recorder)
print("listening", flush=True)
recorder.serve_forever()
