"""Chart definitions, shared by the API, the pages and the reports. `registry` explains how to add one."""
