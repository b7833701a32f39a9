"""From a described loop nest or product to something callable."""
