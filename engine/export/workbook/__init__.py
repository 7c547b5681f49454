"""Export of a linear or additive model as an Excel workbook: a rate table or a scorecard."""
