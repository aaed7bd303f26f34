"""Finding a DataFrame's columns, and refusing those whose type makes no tensor."""

from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.mllib.linalg import VectorUDT as OldVectorUDT
from pyspark.sql import Column, DataFrame, functions, types

from rankwise.errors import ConfigurationError, suggest


def field_named(frame: DataFrame, name: str, argument: str) -> types.StructField:
    fields = [field for field in frame.schema.fields if field.name == name]
    if not fields:
        raise ConfigurationError(
            f"{argument} names the column {name!r}, which the DataFrame lacks. {suggest(name, frame.columns)}"
        )
    if len(fields) > 1:
        raise ConfigurationError(
            f"The DataFrame has {len(fields)} columns called {name!r}. Rename or drop all but one."
        )
    return fields[0]


def column_named(name: str) -> Column:
    """Quoted, or Spark would read a dot in the name as a path into a struct."""
    return functions.col(f"`{name.replace('`', '``')}`")


def as_numbers(field: types.StructField, column: Column) -> Column:
    """The column as numbers or arrays of numbers. Its type alone decides, so a refusal starts no job."""
    if isinstance(field.dataType, VectorUDT | OldVectorUDT):
        return functions.when(column.isNotNull(), vector_to_array(column))  # which would fail on a null, unnamed
    leaf = field.dataType
    while isinstance(leaf, types.ArrayType):
        leaf = leaf.elementType
    if isinstance(leaf, types.NumericType | types.BooleanType):
        return column
    fix = "Encode it first, with StringIndexer or a tokenizer" if isinstance(leaf, types.StringType) else "Convert it"
    raise ConfigurationError(
        f"The column {field.name!r} has the type {field.dataType.simpleString()}, and only numbers, booleans, arrays "
        f"of them and ML vectors become tensors. {fix}, or leave it out."
    )
