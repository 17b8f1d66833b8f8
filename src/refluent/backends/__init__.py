"""Back ends print, compile, load and launch. Nothing outside this package names a vendor."""
