"""Does a server hold up under many trainers and readers, and how fast does it take bytes in?"""
