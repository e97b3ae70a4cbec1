#!/usr/bin/env sh
set -e
mkdir -p logs snapshots
./build/tools/caffe train -solver solver.prototxt -gpu 0 2> logs/train.log
