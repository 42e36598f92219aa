from .embedders import Embedder as Embedder
from .knowledge import Knowledge as Knowledge, KnowledgeConfig as KnowledgeConfig, Snippet as Snippet
from .sources import (
    BaseKnowledgeSource as BaseKnowledgeSource,
    CSVKnowledgeSource as CSVKnowledgeSource,
    JSONKnowledgeSource as JSONKnowledgeSource,
    PDFKnowledgeSource as PDFKnowledgeSource,
    StringKnowledgeSource as StringKnowledgeSource,
    TextFileKnowledgeSource as TextFileKnowledgeSource,
)
