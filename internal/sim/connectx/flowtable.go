package connectx

import (
	"cmp"
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

type flowTable struct {
	groups table[flowGroup]
	flows  []*flow // by index
	onMiss []destination
}

// A flowGroup is a range of a table's flows, which share a mask.
type flowGroup struct {
	first, last uint32
	mask        match
}

// The commands on a table all name it in the same place.
var tableIn = ifc.SetFTEInTableID

func (c *Card) createFlowTable(in, out []byte) error {
	const receiveTable = 0
	if kind := ifc.CreateFlowTableInTableType.Get(in); kind != receiveTable {
		return refuse(ifc.StatusBadParamErr, "the card has no flow table of type %d", kind)
	}
	t := &flowTable{groups: newTable[flowGroup]("flow group", 1, 1<<24)}
	t.setMiss(ifc.CreateFlowTableInFlowTableContext.From(in))
	_, err := c.steering.tables.add(t, out)
	return err
}

func (t *flowTable) setMiss(context []byte) {
	const forward = 1
	t.onMiss = nil
	if ifc.FlowTableContextTableMissAction.Get(context) == forward {
		t.onMiss = []destination{{toTable, ifc.FlowTableContextTableMissID.Get32(context)}}
	}
}

func (c *Card) modifyFlowTable(in, _ []byte) error {
	t, err := c.steering.tables.find(tableIn.Get32(in))
	if err == nil {
		t.setMiss(ifc.ModifyFlowTableInFlowTableContext.From(in))
	}
	return err
}

func (c *Card) destroyFlowTable(in, _ []byte) error {
	err := c.steering.tables.check(tableIn.Get32(in))
	delete(c.steering.tables.items, tableIn.Get32(in))
	return err
}

func (c *Card) setRootTable(in, _ []byte) error {
	if modifierIn.IsSet(in) { // The last table is about to go.
		c.steering.root = 0
		return nil
	}
	err := c.steering.tables.check(tableIn.Get32(in))
	if err == nil {
		c.steering.root = tableIn.Get32(in)
	}
	return err
}

func (c *Card) createFlowGroup(in, out []byte) error {
	const outerHeaders = 1
	t, err := c.steering.tables.find(tableIn.Get32(in))
	if err != nil {
		return err
	}
	group := flowGroup{first: ifc.CreateFlowGroupInStartFlowIndex.Get32(in), last: ifc.CreateFlowGroupInEndFlowIndex.Get32(in)}
	if ifc.CreateFlowGroupInMatchCriteriaEnable.Get(in)&outerHeaders != 0 {
		group.mask = match(ifc.CreateFlowGroupInMatchCriteria.Copy(in))
	}
	_, err = t.groups.add(group, out)
	return err
}

func (c *Card) destroyFlowGroup(in, _ []byte) error {
	t, err := c.steering.tables.find(tableIn.Get32(in))
	if err != nil {
		return err
	}
	number := ifc.DestroyFlowGroupInGroupID.Get32(in)
	err = t.groups.check(number)
	delete(t.groups.items, number)
	return err
}

func (t *flowTable) search(index uint32) (int, bool) {
	return slices.BinarySearchFunc(t.flows, index, func(f *flow, index uint32) int { return cmp.Compare(f.index, index) })
}

func (c *Card) setFlow(in, _ []byte) error {
	t, err := c.steering.tables.find(tableIn.Get32(in))
	if err != nil {
		return err
	}
	context := ifc.SetFTEInFlowContext.From(in)
	group, err := t.groups.find(ifc.FlowContextGroupID.Get32(context))
	if err != nil {
		return err
	}
	value := ifc.FlowContextMatchValue.Copy(context)
	f := &flow{index: ifc.SetFTEInFlowIndex.Get32(in), mask: group.mask, value: match(value), destinations: destinationsOf(context)}
	if f.index < group.first || f.index > group.last {
		return refuse(ifc.StatusBadParamErr, "flow %d is outside its group", f.index)
	}
	f.unmatchable = slices.Max(value[len(f.value):]) != 0
	i, exists := t.search(f.index)
	if exists {
		t.flows[i] = f
	} else {
		t.flows = slices.Insert(t.flows, i, f)
	}
	return nil
}

func destinationsOf(context []byte) (destinations []destination) {
	const size = 8
	if ifc.FlowContextAction.Get(context)&ifc.ActionFwdDest == 0 {
		return nil
	}
	entries := ifc.FlowContextDestination.From(context)
	for i := range min(int(ifc.FlowContextDestinationListSize.Get(context)), len(entries)/size) {
		entry := entries[i*size:]
		destinations = append(destinations, destination{ifc.DestFormatStructDestinationType.Get32(entry), ifc.DestFormatStructDestinationID.Get32(entry)})
	}
	return destinations
}

func (c *Card) deleteFlow(in, _ []byte) error {
	t, err := c.steering.tables.find(tableIn.Get32(in))
	if err != nil {
		return err
	}
	i, exists := t.search(ifc.DeleteFTEInFlowIndex.Get32(in))
	if !exists {
		return refuse(ifc.StatusBadResErr, "the table has no such flow")
	}
	t.flows = slices.Delete(t.flows, i, i+1)
	return nil
}
