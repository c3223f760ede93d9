"""`tf.train.Example`, declared to protobuf, so that only decoding pictures needs TensorFlow."""

from functools import cache
from typing import Any

from robostage.core.errors import import_extra

_PACKAGE = "robostage"


@cache
def example_class() -> Any:
    descriptors = import_extra("google.protobuf.descriptor_pb2", "core[tfrecord]", "Reading RLDS")
    from google.protobuf import descriptor_pool, message_factory

    field = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="example.proto", package=_PACKAGE, syntax="proto3")

    def add(message: Any, name: str, number: int, kind: int | str, repeated: bool = False, **more: Any) -> None:
        if isinstance(kind, str):
            kind, more["type_name"] = field.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
        label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
        message.field.add(name=name, number=number, type=kind, label=label, **more)

    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    lists = {"bytes": field.TYPE_BYTES, "float": field.TYPE_FLOAT, "int64": field.TYPE_INT64}
    for number, (name, kind) in enumerate(lists.items(), 1):
        add(file.message_type.add(name=f"{name.title()}List"), "value", 1, kind, repeated=True)
        add(feature, f"{name}_list", number, f"{name.title()}List", oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    add(entry, "key", 1, field.TYPE_STRING)
    add(entry, "value", 2, "Feature")
    add(features, "feature", 1, "Features.FeatureEntry", repeated=True)
    add(file.message_type.add(name="Example"), "features", 1, "Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.Example"))
