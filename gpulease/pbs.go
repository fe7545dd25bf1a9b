package main

import (
	"errors"

	"github.com/gpulease/gpulease/internal/config"
	"github.com/gpulease/gpulease/internal/node"
	pbssetup "github.com/gpulease/gpulease/internal/pbs/setup"
	"github.com/gpulease/gpulease/internal/plan"
)

type setupPBSCmd struct {
	Classic     bool        `help:"Use prologue and epilogue scripts instead of a MoM hook. Run this on each host too."`
	SplitNodes  bool        `help:"Split each node into a CPU and a GPU vnode. Run this on each host too."`
	Cores       int         `placeholder:"N" help:"With --split-nodes: the cores of a node."`
	GPUs        int         `name:"gpus" placeholder:"N" help:"With --split-nodes: the GPUs of a node."`
	GPUVnodeMem config.Size `name:"gpu-vnode-mem" placeholder:"SIZE" help:"With --split-nodes: the memory for GPU jobs."`
	Force       bool        `help:"Go ahead although some jobs would not run as they do now."`
	Undo        bool        `help:"Take out what set-up has added."`
	Apply       bool        `help:"Make the changes."`
}

func (c *setupPBSCmd) Validate() error {
	switch {
	case !c.SplitNodes && (c.Cores != 0 || c.GPUs != 0 || c.GPUVnodeMem.Bytes != 0):
		return errors.New("--cores, --gpus and --gpu-vnode-mem go with --split-nodes")
	case c.SplitNodes && !c.Undo && (c.GPUs < 1 || c.Cores <= c.GPUs):
		return errors.New("--split-nodes needs the size of a node, with more cores than GPUs, as in: --cores 16 --gpus 4")
	}
	return nil
}

func (c *setupPBSCmd) Run(a *app) error {
	n, err := node.Open()
	if err != nil {
		return err
	}
	setup := pbssetup.Setup{Tree: n.Tree, Config: n.Config, Classic: c.Classic, Undo: c.Undo, Force: c.Force}
	if c.SplitNodes {
		setup.Split = &pbssetup.Layout{Cores: c.Cores, GPUs: c.GPUs, GPUMemoryMiB: c.GPUVnodeMem.MiB()}
	}
	return setup.Run(a.ctx, &plan.Runner{Out: a.stdout, Apply: c.Apply})
}
