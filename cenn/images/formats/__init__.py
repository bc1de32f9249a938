"""One module per family of image formats. Each lists the pages of a file as `page.PageEntry`."""
