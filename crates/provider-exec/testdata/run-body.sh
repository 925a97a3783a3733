#!/bin/sh
# Tests link to this file and write a body beside the link. Running a file that was just written
# fails while another thread's new child still holds it open.
here=$(dirname "$0")
. "$here/body"
