from .exporting import export as export
from .exporting import register_with_skl2onnx as register_with_skl2onnx
from .model_files.archive import load as load
from .model_files.archive import save as save
from .readers.table import read_batches as read_batches
from .readers.table import read_table as read_table
from .readers.tu import read_tu as read_tu
