"""The VPC."""

from collections.abc import Mapping, Sequence
from ipaddress import IPv4Network

import pulumi
import pulumi_aws as aws

_FIRST_LOCAL_BLOCK = 10


class Network(pulumi.ComponentResource):
    """One subnet in each zone, so that moving the GPUs to another zone changes nothing else.

    Nodes get public addresses in place of a NAT gateway, which would bill for every gigabyte of model and image.
    No security group lets anything in from outside.
    """

    vpc_id: pulumi.Output[str]
    address_range = "10.42.0.0/16"
    subnet_ids: dict[str, pulumi.Output[str]]
    """By zone id."""

    def __init__(
        self,
        name: str,
        *,
        zones: Sequence[str],
        local_zones: Sequence[str] = (),
        tags: Mapping[str, str],
        address_range: str | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """
        Args:
            name: The Pulumi name, which prefixes the names of the children.
            zones: The ids of the Availability Zones that get a subnet.
            local_zones: The ids of the Local Zones that get one.
            tags: Tags for every AWS resource.
            address_range: The VPC's CIDR range, of which each subnet gets a sixteenth. Unset, 10.42.0.0/16.
            opts: Pulumi's resource options.
        """
        super().__init__("dynorig:aws:Network", name, None, opts)
        child = pulumi.ResourceOptions(parent=self)
        self.address_range = address_range or self.address_range
        sixteenths = [str(block) for block in IPv4Network(self.address_range).subnets(prefixlen_diff=4)]
        vpc = aws.ec2.Vpc(
            f"{name}-vpc",
            cidr_block=self.address_range,
            enable_dns_support=True,
            enable_dns_hostnames=True,
            tags=tags,
            opts=child,
        )
        gateway = aws.ec2.InternetGateway(f"{name}-gateway", vpc_id=vpc.id, tags=tags, opts=child)
        routes = aws.ec2.RouteTable(
            f"{name}-routes",
            vpc_id=vpc.id,
            routes=[{"cidr_block": "0.0.0.0/0", "gateway_id": gateway.id}],
            tags=tags,
            opts=child,
        )
        # By the zone's own number, so that a zone that AWS adds later moves no other subnet.
        blocks = {zone: sixteenths[int(zone.rpartition("-az")[2])] for zone in zones}
        blocks.update(zip(local_zones, sixteenths[_FIRST_LOCAL_BLOCK:], strict=False))
        self.vpc_id = vpc.id
        self.subnet_ids = {}
        for zone, block in blocks.items():
            subnet = aws.ec2.Subnet(
                f"{name}-{zone}",
                vpc_id=vpc.id,
                availability_zone_id=zone,
                cidr_block=block,
                map_public_ip_on_launch=True,
                tags=tags,
                opts=child,
            )
            aws.ec2.RouteTableAssociation(
                f"{name}-{zone}-routes", subnet_id=subnet.id, route_table_id=routes.id, opts=child
            )
            self.subnet_ids[zone] = subnet.id
        self.register_outputs({"vpcId": self.vpc_id})
