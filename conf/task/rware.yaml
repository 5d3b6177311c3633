_target_: marl.games.warehouse.Warehouse
