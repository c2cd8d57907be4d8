.PHONY: keep-formats

# Run once for each release that changes a stored format or the extension's version.
keep-formats:
	@$(PACKAGES) test
	@$(HARNESS) -m formats.keep
